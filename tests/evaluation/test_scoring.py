import math
import random

import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy import stats
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel

from lmkiln.data.templates import PromptFormat
from lmkiln.evaluation.comparison import bits_of, compare
from lmkiln.evaluation.scoring import Scorer
from lmkiln.tokenizer.definition import Definition
from lmkiln.tokenizer.encoder import Encoder

END = "<|endoftext|>"
WORDS = ["Kiln", "clay", "glaze", "fire", "Ofen", "żar", "窯"]
TEXTS = [" ".join(random.Random(seed).choices(WORDS, k=3 + seed % 9)) for seed in range(40)]
SIZES = [len(text.encode()) for text in TEXTS]


def encoder_of(tokenizer):
    tokenizer.add_special_tokens([END])
    return Encoder(Definition(Definition.of(tokenizer).spec, {"eos_token": END}))


def byte_tokenizer(normalizer=None):
    tokenizer = Tokenizer(
        models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.normalizer = normalizer
    return tokenizer


def word_tokenizer(words):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<unk>", *words])}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def new_model(vocab_size):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=vocab_size, n_layer=1, n_embd=16, n_head=2, initializer_range=0.3)
    return GPT2LMHeadModel(config).eval()


def score(tokenizer, context_length=128, template=None, closes=True):
    encoder = encoder_of(tokenizer)
    marks = {
        "hash": np.arange(len(TEXTS), dtype=np.uint64),
        "opens": [True] * len(TEXTS),
        "closes": [closes] * len(TEXTS),
    }
    rows = pa.record_batch({"text": pa.array(TEXTS, pa.large_string()), **marks})
    return Scorer(new_model(encoder.vocab_size), encoder, PromptFormat(template), context_length).scores(rows)


def compared(ours, theirs, sizes=SIZES):
    return compare(ours, theirs, np.array(sizes), np.arange(len(sizes)))


@pytest.mark.parametrize("closes", [True, False])
@pytest.mark.parametrize(("prompt", "context_length"), [("", 128), ("", 7), ("Say:", 128), ("A long prompt:", 9)])
def test_every_byte_is_predicted_once_whatever_the_template_and_the_context(prompt, context_length, closes):
    tokenizer = byte_tokenizer()
    scores, model, nats = (
        score(tokenizer, context_length, (prompt and prompt + "{text}") or None, closes),
        new_model(257),
        np.zeros(len(TEXTS)),
    )
    for number, text in enumerate(TEXTS):
        ids = [256] * (not prompt) + tokenizer.encode(prompt + text).ids + [256] * closes
        for start in range(0, len(ids) - 1, context_length):
            window = torch.tensor(ids[start : start + context_length + 1])
            losses = -model(window[None, :-1]).logits[0].log_softmax(-1).gather(1, window[1:, None])
            nats[number] += losses[max(0, len(prompt) - 1 - start) :].sum().item()
    assert (scores["tokens"].tolist(), scores["lost_bytes"].sum()) == ([size + closes for size in SIZES], 0)
    assert bits_of(scores) == pytest.approx(nats / math.log(2), rel=1e-5)


def test_a_tokenizer_gains_nothing_by_losing_text():
    whole, half, nothing = (score(word_tokenizer(WORDS[:count])) for count in (7, 3, 0))
    assert nothing["nats"].sum() < half["nats"].sum() < whole["nats"].sum()
    assert compared(bits_of(nothing), bits_of(half)).low > 0 < compared(bits_of(half), bits_of(whole)).low
    assert (whole["lost_bytes"].sum(), nothing["lost_bytes"].tolist()) == (0, SIZES)


def test_what_a_normalizer_changes_is_lost_too():
    capitals = sum(letter.isupper() for text in TEXTS for letter in text)
    assert score(byte_tokenizer(normalizers.Lowercase()))["lost_bytes"].sum() == capitals


def test_for_blocks_of_one_size_the_interval_is_that_of_the_paired_t_test():
    draw = np.random.default_rng(0)
    theirs = draw.normal(2000, 400, 16)
    ours = theirs + draw.normal(-10, 15, 16)
    found = compared(ours, theirs, [1000] * 16)
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(ours / 1000, theirs / 1000).confidence_interval())
    assert found.high < 0


@pytest.mark.parametrize(("blocks", "shortest"), [(16, 1000), (2, 20), (3, 20), (5, 20)])
def test_of_two_equal_models_one_seems_better_about_once_in_forty_times(blocks, shortest):
    draw, wins = np.random.default_rng(0), 0
    for _ in range(2000):
        sizes = draw.integers(shortest, 9000, blocks)
        ours, theirs = sizes * draw.normal(2, 0.3, blocks) + draw.normal(0, 1, (2, blocks)) * sizes**0.5
        wins += compared(ours, theirs, sizes).high < 0
    assert 30 < wins < 75
