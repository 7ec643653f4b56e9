"""The cached ways to a tokenizer, and their counts in words. Heavy imports wait until one is really built."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from lmkiln.recipe.model import Tokenizer
from lmkiln.sources.repos import Repo
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.stage import Unhashed, stage
from lmkiln.tokenizer.definition import with_companions

if TYPE_CHECKING:
    import pyarrow as pa


# Gives batches of one split's text, up to a number of bytes.
Sampler = Callable[[Literal["train", "holdout"], int], Iterable["pa.Array"]]
SAMPLE_MB = {"bpe": 64, "unigram": 16, "whitespace": 64}
HOLDOUT_SAMPLE_BYTES = 2 * 10**6


@dataclass(frozen=True, kw_only=True)
class TokenizerFiles(Artifact):
    vocab_size: int


def imported_tokenizer(
    repo: Repo, special_tokens: list[str], pattern: str | None = None, chat_template: str | None = None
) -> TokenizerFiles:
    return converted_tokenizer(with_companions(repo), special_tokens, pattern, chat_template)


@stage("import-tokenizer", version=3, result=TokenizerFiles)
def converted_tokenizer(
    repo: Repo, special_tokens: list[str], pattern: str | None, chat_template: str | None, *, out: Path
) -> Counts:
    from lmkiln.tokenizer.converting import convert

    return convert(repo, out, pattern, training_tokens=special_tokens, chat_template=chat_template)


@stage("train-tokenizer", version=1, result=TokenizerFiles)
def trained_tokenizer(
    documents: object, corpus_bytes: int, settings: Tokenizer, sampler: Unhashed[Sampler], *, out: Path
) -> Counts:
    """`documents` is whatever decides the text that the sampler gives."""
    from lmkiln.tokenizer.comparing import measure_fit
    from lmkiln.tokenizer.encoder import load_encoder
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


def summarize_tokenizer(counts: Counts) -> str:
    origin = f"from {counts['file']}" if counts["kind"] == "pretrained" else counts["kind"]
    return f"{counts['vocab_size']:,} tokens, {origin}"


def describe_tokenizer(counts: Counts) -> list[str]:
    finding = describe_check(counts) if counts["kind"] == "pretrained" else _describe_fit(counts["holdout"])
    return [f"Tokenizer: {summarize_tokenizer(counts)}. {finding}", *counts["notes"]]


def describe_check(counts: Counts) -> str:
    ties = f", but for {counts['ties']:,} split another way at the same score" if counts["ties"] else ""
    return f"The ids are those of {counts['engine']} on {counts['texts_checked']:,} texts{ties}."


def describe_conversion(result: Counts) -> list[str]:
    lines = [*describe_tokenizer(result), f"Written to {result['out']}"]
    if proposal := result["pull_request"]:
        lines += [
            f"Pull request: {proposal['url']}" if proposal["url"] else f"{proposal['repo']} already has this file.",
            f'Load it with Tokenizer.from_pretrained("{proposal["repo"]}", revision="{proposal["revision"]}")',
        ]
    return lines


def _describe_fit(fit: Counts) -> str:
    if not fit["bytes_per_token"]:
        return "There is no held-out text to measure it on."
    return f"On the holdout: {fit['bytes_per_token']:.2f} bytes per token, {fit['unknown_rate']:.2%} unknown."
