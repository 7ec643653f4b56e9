"""Resolves whatever lies outside to bytes or a commit."""

from dataclasses import dataclass
from functools import cache

from rich.filesize import decimal

from lmkiln.recipe.model import Model
from lmkiln.recipe.reading import Origin
from lmkiln.recipe.schema import Data
from lmkiln.recipe.tokenizer import Tokenizer
from lmkiln.sources.repos import Repo, resolve_repo
from lmkiln.sources.resolving import resolve_source
from lmkiln.sources.source import Source
from lmkiln.tasks.stage_task import stage_task
from lmkiln.wording import counted


@dataclass(frozen=True)
class Inputs:
    data: Source
    holdout: Source | None
    tokenizer: Repo | None
    model: Repo | None
    cached: bool


def _describe(inputs: Inputs) -> str:
    return f"{counted(len(inputs.data.files), 'file')}, {decimal(inputs.data.size)}"


@stage_task("download", _describe)
def download(data: Data, tokenizer: Tokenizer, model: Model) -> Inputs:
    source = resolve_source(data.part(Origin))
    holdout = resolve_source(_holdout_origin(data, own)) if (own := data.holdout.source) else None
    # A model and its own tokenizer are resolved once, and so to one commit.
    resolve = cache(resolve_repo)
    base = resolve(model.pretrained, model.revision) if model.pretrained else None
    vocabulary = resolve(*repo) if (repo := tokenizer.repo_for(model)) else None
    return Inputs(source, holdout, vocabulary, base, source.cached and (not holdout or holdout.cached))


def _holdout_origin(data: Data, source: str | list[str]) -> Origin:
    origin = Origin(source=source, format=data.format, max_expansion=data.max_expansion, split=data.holdout.split)
    # Another split of the same data set lies in the same configuration and revision.
    shared = {"config": data.config, "revision": data.revision, "sha256": data.sha256}
    return origin.model_copy(update=shared) if source == data.source else origin
