"""The steps from a recipe's sources to tokens."""

import logging
from dataclasses import dataclass
from functools import cache, partial

from rich.filesize import decimal

from lmkiln.data import tokenizing
from lmkiln.data.documents import Documents
from lmkiln.data.executor import on_cluster
from lmkiln.data.holdout import documents_to_score
from lmkiln.data.preprocessing import prepare_documents
from lmkiln.data.report import data_report, report_lines
from lmkiln.data.tokenizer_sample import sample_texts
from lmkiln.data.tokens import TokenFiles
from lmkiln.pipeline.context import Context, step
from lmkiln.recipe.data import Origin
from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.schema import Data, Recipe
from lmkiln.runtime.formatting import counted
from lmkiln.sources.repos import Repo, resolve_repo
from lmkiln.sources.resolving import resolve_source
from lmkiln.sources.source import Source
from lmkiln.store.stage import Unhashed
from lmkiln.tokenizer.stages import TokenizerFiles, imported_tokenizer, summarize_tokenizer, trained_tokenizer
from lmkiln.training.data_budget import usable_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """Whatever lies outside, resolved to bytes or a commit."""

    data: Source
    holdout: Source | None
    tokenizer: Repo | None
    model: Repo | None
    cached: bool


@step("download", lambda inputs: f"{counted(len(inputs.data.files), 'file')}, {decimal(inputs.data.size)}")
def download(spec: Recipe) -> Inputs:
    data, model = spec.data, spec.model
    source = resolve_source(data.part(Origin), partial(usable_bytes, spec))
    holdout = resolve_source(_holdout_origin(data, own)) if (own := data.holdout.source) else None
    # A model and its own tokenizer are resolved once, and so to one commit.
    resolve = cache(resolve_repo)
    base = resolve(model.pretrained, model.revision) if model.pretrained else None
    vocabulary = resolve(*repo) if (repo := spec.tokenizer.repo_for(model)) else None
    return Inputs(source, holdout, vocabulary, base, source.cached and (not holdout or holdout.cached))


def _holdout_origin(data: Data, source: str | list[str]) -> Origin:
    origin = Origin(source=source, format=data.format, max_expansion=data.max_expansion, split=data.holdout.split)
    # Another split of the same data set lies in the same configuration and revision.
    shared = {"config": data.config, "revision": data.revision, "sha256": data.sha256}
    return origin.model_copy(update=shared) if source == data.source else origin


def _describe_documents(documents: Documents) -> str:
    dropped = documents.documents_in - documents.documents
    return counted(documents.documents, "document") + (f", {dropped:,} dropped" if dropped else "")


@step("preprocess", _describe_documents)
def preprocess(inputs: Inputs, spec: Recipe) -> Documents:
    with on_cluster(spec.data.cluster):
        return prepare_documents(inputs.data, inputs.holdout, spec.data, spec.prompt)


@step("preprocess", _describe_documents)
def preprocess_to_score(inputs: Inputs, spec: Recipe) -> Documents:
    """Widens a holdout that has too little unseen text to score a model on."""
    with on_cluster(spec.data.cluster):
        return documents_to_score(inputs.data, inputs.holdout, spec.data, spec.prompt)


@step("train-tokenizer", lambda tokenizer: summarize_tokenizer(tokenizer.counts))
def train_tokenizer(
    documents: Documents, inputs: Inputs, spec: Recipe, given: TokenizerFiles | None = None
) -> TokenizerFiles:
    """Takes the given tokenizer, imports the recipe's, or trains one on the training split."""
    settings, prompt = spec.tokenizer, spec.prompt
    if given:
        return given
    if inputs.tokenizer:
        return imported_tokenizer(
            inputs.tokenizer, settings.all_special_tokens, settings.pattern, settings.chat_template
        )
    sampler = partial(sample_texts, documents, seed=settings.seed, prompt=prompt)
    return trained_tokenizer({"text": documents, "prompt": prompt}, documents.train_bytes, settings, Unhashed(sampler))


@step("tokenize", lambda tokens: f"{tokens.train_tokens:,} tokens to train on, {tokens.holdout_tokens:,} held out")
def tokenize(documents: Documents, tokenizer: TokenizerFiles, data: Data, prompt: Prompt | None) -> TokenFiles:
    with on_cluster(data.cluster):
        return tokenizing.tokenize(documents, tokenizer, prompt, data.min_unique_tokens)


def report_data(
    context: Context, inputs: Inputs, documents: Documents, tokenizer: TokenizerFiles, tokens: TokenFiles
) -> str:
    """Shows the data report to those who watch the run, and gives it as Markdown."""
    if not context.orchestrator:
        return ""
    for line in report_lines(inputs.data, documents, tokenizer, tokens):
        log.info("  %s", line)
    report = data_report(inputs.data, documents, tokenizer, tokens)
    context.orchestrator.show_data_report(report)
    return report
