"""The cached ways to a tokenizer. Their heavy imports wait until one is really built."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from lmkiln.recipe.tokenizer import Tokenizer
from lmkiln.sources.repos import Repo
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.keys import Unhashed
from lmkiln.store.stage import stage
from lmkiln.tokenizer.companions import with_companions

if TYPE_CHECKING:
    import pyarrow as pa

# Gives batches of one side's text, up to a number of bytes.
Sampler = Callable[[Literal["train", "holdout"], int], Iterable["pa.Array"]]
SAMPLE_MB = {"bpe": 64, "unigram": 16, "whitespace": 64}
HOLDOUT_SAMPLE_BYTES = 2 * 10**6


def imported_tokenizer(
    repo: Repo, special_tokens: list[str], pattern: str | None = None, chat_template: str | None = None
) -> Artifact:
    return converted_tokenizer(with_companions(repo), special_tokens, pattern, chat_template)


@stage("import-tokenizer", version=3)
def converted_tokenizer(
    repo: Repo, special_tokens: list[str], pattern: str | None, chat_template: str | None, *, out: Path
) -> Counts:
    from lmkiln.tokenizer.converting import convert

    return convert(repo, out, pattern, training_tokens=special_tokens, chat_template=chat_template)


@stage("train-tokenizer", version=1)
def trained_tokenizer(
    documents: object, corpus_bytes: int, settings: Tokenizer, sampler: Unhashed[Sampler], *, out: Path
) -> Counts:
    """`documents` is whatever decides the text that the sampler gives."""
    from lmkiln.tokenizer.encoder import load_encoder
    from lmkiln.tokenizer.measuring import measure_fit
    from lmkiln.tokenizer.special_tokens import set_chat_template
    from lmkiln.tokenizer.training import between_spellings, train

    kind, specials = settings.kind or "bpe", settings.all_special_tokens
    sample = sampler.value("train", int((settings.sample_mb or SAMPLE_MB[kind]) * 10**6))
    definition, notes = train(kind, sample, settings.vocab_size, specials, corpus_bytes)
    set_chat_template(definition, settings.chat_template)
    definition.write(out)
    holdout = sampler.value("holdout", HOLDOUT_SAMPLE_BYTES)
    fit = measure_fit(load_encoder(out), (between_spellings(texts, specials) for texts in holdout))
    return {"kind": kind, "vocab_size": definition.vocab_size, "holdout": asdict(fit), "notes": notes}
