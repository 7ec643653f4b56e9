import torch
from transformers import GPT2Config, GPT2LMHeadModel

from lmkiln.evaluation.generation import continue_prompts
from lmkiln.recipe.schema import Sampling

END = 3


def model_that_prefers(logits):
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=len(logits), n_positions=16)).eval()
    model.lm_head.register_forward_hook(lambda head, inputs, output: torch.tensor(logits).expand_as(output).clone())
    return model


def test_the_repetition_penalty_spares_the_prompts_tokens_and_a_sample_stops_at_the_end_token():
    model = model_that_prefers([-100.0, -101.0, -150.0, -102.0])
    greedy = Sampling(temperature=0, repetition_penalty=1.2)
    assert continue_prompts(model, [[0, 1], [2]], greedy, END, 16, seed=0) == [[0, 1], [0, 1]]


def test_a_sample_ends_where_the_context_does():
    model = model_that_prefers([5.0, 0.0, 0.0, 0.0])
    assert continue_prompts(model, [[1] * 14], Sampling(temperature=0), END, 16, seed=0) == [[0, 0, 0]]
