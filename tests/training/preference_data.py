"""A tiny base that can chat, and preferences that it can learn: good answers thank, and bad ones grumble."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = [first + second for first in "bcdfghjklm" for second in "aeiou"]
THANKS, GRUMBLES = WORDS[:20], WORDS[12:32]
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def save_base(folder, lines=None):
    """Its tokenizer knows the words above, or is trained on some lines."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(word[0], word[1]) for word in WORDS] + [("Ġ", word) for word in WORDS]
    vocabulary = {token: number for number, token in enumerate([*symbols, *map("".join, merges)])}
    engine = Tokenizer(models.BPE(vocabulary, merges))
    engine.pre_tokenizer, engine.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if lines:
        engine.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=2000, initial_alphabet=symbols))
    engine.add_special_tokens(["<|end|>", "<|user|>", "<|assistant|>", "<|system|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=engine, eos_token="<|end|>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, max_position_embeddings=2**14, **sizes
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def pairs(count, seed=0, good=THANKS, bad=GRUMBLES):
    draw = random.Random(seed)

    def say(role, words):
        return [{"role": role, "content": " ".join(draw.choices(words, k=draw.randrange(6, 14)))}]

    return [
        {"prompt": say("user", WORDS), "chosen": say("assistant", good), "rejected": say("assistant", bad)}
        for _ in range(count)
    ]


def marks(count, seed=0):
    """A third are bad."""
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if number % 3 else "rejected"], "label": number % 3 > 0}
        for number, row in enumerate(pairs(count, seed))
    ]


def write(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
