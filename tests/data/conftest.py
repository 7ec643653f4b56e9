import json
import random
from dataclasses import dataclass
from functools import cached_property

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from lmkiln.data.inspection import KeptDocuments, view_documents
from lmkiln.data.preprocessing import prepare_documents
from lmkiln.data.report import data_report, report_lines
from lmkiln.data.templates import load_prompt_format
from lmkiln.data.tokenizing import tokenize
from lmkiln.data.tokens import open_tokens
from lmkiln.recipe.data import Origin
from lmkiln.recipe.loading import load_recipe
from lmkiln.sources.repos import resolve_repo
from lmkiln.sources.resolving import resolve_source
from lmkiln.tokenizer.encoder import load_encoder
from lmkiln.tokenizer.stages import imported_tokenizer

WORDS = "the a cat dog sat ran on under mat tree red small café 日本 it's 42 and then, slowly. Why? (so) river".split()  # noqa: SIM905


def _sentence(rng, words=12):
    return " ".join(rng.choices(WORDS, k=words))


@dataclass
class Prepared:
    """The data stages of one recipe, each run when it is first asked for."""

    spec: object
    tokenizer: object

    @cached_property
    def source(self):
        return resolve_source(self.spec.data.part(Origin))

    @cached_property
    def holdout(self):
        return (own := self.spec.data.holdout.source) and resolve_source(Origin(source=own))

    @cached_property
    def documents(self):
        return prepare_documents(self.source, self.holdout, self.spec.data, self.spec.prompt)

    @cached_property
    def tokens(self):
        return tokenize(self.documents, self.tokenizer, self.spec.prompt, self.spec.data.min_unique_tokens)

    @property
    def encoder(self):
        return load_encoder(self.tokenizer.path)

    @property
    def reference(self):
        return Tokenizer.from_file(str(self.tokenizer.path / "tokenizer.json"))

    @property
    def prompt_format(self):
        return load_prompt_format(self.tokens.path)

    @property
    def kept(self):
        return KeptDocuments(self.documents, self.spec.prompt, self.encoder, self.spec.data.min_unique_tokens)

    def views(self, with_tokens=False):
        return list(view_documents(self.kept, with_tokens))

    def texts(self, split_name=None):
        return [view["text"] for view in self.views() if split_name in (None, view["split"])]

    def examples(self, split_name):
        tokens = open_tokens(self.tokens, split_name)
        return [tuple(part.tolist() for part in tokens.example(index)) for index in range(len(tokens))]

    def report(self, markdown=False):
        stages = (self.source, self.documents, self.tokenizer, self.tokens)
        return data_report(*stages) if markdown else "\n".join(report_lines(*stages))

    def dropped(self):
        return {reason: drop["count"] for reason, drop in self.documents.counts["dropped"].items()}


@pytest.fixture(scope="session")
def gpt2():
    return imported_tokenizer(resolve_repo("openai-community/gpt2"), ["<|startoftext|>"])


@pytest.fixture(scope="session")
def llama_like(tmp_path_factory):
    """It begins each document with <s> and a space, so it shows wherever a text was cut."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([*WORDS, "Q: A:\n\n"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    folder = tmp_path_factory.mktemp("llama-like")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return imported_tokenizer(resolve_repo(str(folder)), [])


@pytest.fixture(scope="session")
def smollm():
    return imported_tokenizer(resolve_repo("HuggingFaceTB/SmolLM2-135M-Instruct"), [])


@pytest.fixture
def chats(sentences):
    """Of one to three exchanges each."""

    def make(count, system=None):
        said, opening = iter(sentences(6 * count)), [{"role": "system", "content": system}] if system else []
        roles = (["user", "assistant"] * (1 + number % 3) for number in range(count))
        return [{"messages": opening + [{"role": role, "content": next(said)} for role in each]} for each in roles]

    return make


@pytest.fixture
def prepare(tmp_path_factory, gpt2):
    """The data is a path, one file's text, or rows: strings or mappings."""

    def saved(data):
        if not isinstance(data, str | list):
            return data
        path = tmp_path_factory.mktemp("data") / ("book.txt" if isinstance(data, str) else "rows.jsonl")
        rows = (json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in data)
        path.write_text(data if isinstance(data, str) else "".join(rows), encoding="utf-8")
        return path

    def run(data, overrides=None, tokenizer=gpt2, holdout=None):
        own = {"data.holdout.source": saved(holdout)} if holdout else {}
        return Prepared(
            load_recipe([], {"name": "t", "data.source": saved(data), **own, **(overrides or {})}), tokenizer
        )

    return run


@pytest.fixture
def sentences():
    def make(count, seed=0, words=12):
        rng = random.Random(seed)
        return [_sentence(rng, words) for _ in range(count)]

    return make


@pytest.fixture
def book(sentences):
    """Lines with every kind of gap between them, which tokenizers split in different ways."""

    def make(lines, seed=0):
        gaps = random.Random(seed).choices(["\n", "\n\n", "\n\n\n", " \n", "\n    "], k=lines)
        return "".join(line + gap for line, gap in zip(sentences(lines, seed), gaps, strict=True))

    return make


@pytest.fixture
def captions(sentences):
    rng = random.Random(1)
    return [{"text": text, "image": n // 5, "sim": rng.random()} for n, text in enumerate(sentences(500))]


@pytest.fixture
def conditioned():
    return {
        "data.holdout": {"fraction": 0.2, "group_by": "image"},
        "prompt.template": "<|startoftext|>Similarity: {sim}, Query: {text}",
        "prompt.conditions.sim": {"column": "sim", "percentiles": [33, 66], "levels": ["low", "medium", "high"]},
    }


@pytest.fixture
def small_reads(monkeypatch):
    """Makes a few hundred kilobytes go through what otherwise takes hundreds of megabytes."""

    def shrink(batch_bytes, range_bytes=1 << 30):
        for module in ("interface", "decoding", "text"):
            monkeypatch.setattr(f"lmkiln.data.readers.{module}.BATCH_BYTES", batch_bytes)
        monkeypatch.setattr("lmkiln.data.shards.BUCKET_BYTES", 1)
        monkeypatch.setattr("lmkiln.data.shards.RANGE_BYTES", range_bytes)

    return shrink
