"""Trains a unigram model with byte fallback, with sentencepiece."""

import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import sentencepiece

from lmkiln.errors import KilnError
from lmkiln.tokenizer.definition import Definition
from lmkiln.tokenizer.importers.sentencepiece_model import define_model, parse_model

# The trainer skips a long sentence, so each line goes in as runs of words.
SENTENCE = re.compile(r"[^\n]{1,1000}(?![^ \n])|[^\n]{1,1000}")
OPTIONS: dict[str, Any] = {
    "model_type": "unigram",
    "byte_fallback": True,
    "hard_vocab_limit": False,
    # The text stays as it is, so that it decodes back.
    "normalization_rule_name": "identity",
    "add_dummy_prefix": False,
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "bos_id": -1,
    "eos_id": -1,
    # Each thread sums its own share, so the count is fixed to give the same scores on every machine.
    "num_threads": 8,
    "minloglevel": 2,
}


def train_unigram(sample: Iterable[pa.Array], vocab_size: int) -> Definition:
    sentences = (sentence for texts in sample for text in texts.to_pylist() for sentence in SENTENCE.findall(text))
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences, model_writer=model, vocab_size=vocab_size, **OPTIONS
        )
    except (RuntimeError, ValueError) as error:
        needed = re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error))
        cause = f"its characters alone need {int(needed[1]):,} tokens" if needed else str(error)
        raise KilnError(
            f"No unigram tokenizer can be trained on this text: {cause}. Raise tokenizer.vocab_size, or use kind bpe."
        ) from None
    definition = define_model(parse_model(model.getvalue(), Path("the trained model")))
    definition.config["unk_token"] = "<unk>"
    return definition
