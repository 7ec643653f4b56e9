"""The steps from a recipe's sources to tokens."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa
from rich.filesize import decimal

from lmkiln.data import tokenizing
from lmkiln.data.documents import Documents
from lmkiln.data.exclusion import Questions, without_duplicates, without_questions
from lmkiln.data.executor import on_cluster
from lmkiln.data.holdout import documents_to_score
from lmkiln.data.mixing import mixed_tokens
from lmkiln.data.preprocessing import prepare_documents
from lmkiln.data.report import data_report, report_lines
from lmkiln.data.split_rule import SplitName
from lmkiln.data.tokenizer_sample import sample_texts
from lmkiln.data.tokens import TokenFiles
from lmkiln.evaluation.tasks.kinds import Task, prepare_task
from lmkiln.pipeline.context import Context, step
from lmkiln.pipeline.parents import registered_parent
from lmkiln.recipe.data import Origin
from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.schema import Data, Recipe
from lmkiln.runtime.errors import placed
from lmkiln.runtime.formatting import counted
from lmkiln.sources.repos import Repo, resolve_repo
from lmkiln.sources.resolving import resolve_source
from lmkiln.sources.source import Source
from lmkiln.store.stage import Unhashed
from lmkiln.tokenizer.stages import TokenizerFiles, imported_tokenizer, summarize_tokenizer, trained_tokenizer
from lmkiln.training.data_budget import usable_bytes

if TYPE_CHECKING:
    from lmkiln.tracking.parents import Parent

log = logging.getLogger(__name__)


class Sources(NamedTuple):
    data: Source
    holdout: Source | None


@dataclass(frozen=True)
class Inputs:
    """Whatever lies outside, resolved to bytes or a commit."""

    parts: dict[str, Sources]
    tokenizer: Repo | None
    model: Repo | None
    parent: "Parent | None"
    """If the model is a registered version."""
    tasks: dict[str, Task]

    def of(self, part: str) -> "Inputs":
        # Prefect draws its edges by the identity of results.
        return replace(self, parts={part: self.parts[part]}) if len(self.parts) > 1 else self

    @property
    def data(self) -> Source:
        """Where there is one part."""
        ((data, _),) = self.parts.values()
        return data

    @property
    def holdout(self) -> Source | None:
        ((_, holdout),) = self.parts.values()
        return holdout

    @property
    def cached(self) -> bool:
        return all(source.cached for sources in self.parts.values() for source in sources if source)


@dataclass(frozen=True)
class PreparedPart:
    name: str
    spec: Recipe
    inputs: Inputs
    documents: Documents
    tokens: TokenFiles

    def naming(self) -> AbstractContextManager[None]:
        return naming_part(self.name)


@dataclass(frozen=True)
class Prepared:
    inputs: Inputs
    parts: dict[str, PreparedPart]
    tokenizer: TokenizerFiles
    tokens: TokenFiles
    """Of the one part, or of the mix."""
    report: str


def naming_part(name: str) -> AbstractContextManager[None]:
    return placed(f"data.mix.{name}") if name else nullcontext()


def _describe_inputs(inputs: Inputs) -> str:
    sources = [each.data for each in inputs.parts.values()]
    return f"{counted(sum(len(each.files) for each in sources), 'file')}, {decimal(sum(each.size for each in sources))}"


@step("download", _describe_inputs)
def download(spec: Recipe) -> Inputs:
    tasks = {name: prepare_task(name, settings) for name, settings in spec.evaluate.tasks.items()}
    parts = {name: _sources(name, part) for name, part in spec.parts.items()}
    model, parent = spec.model, registered_parent(spec)

    # A model and its own tokenizer are resolved once, and so to one commit.
    @cache
    def resolve(location: str, revision: str | None) -> Repo:
        if parent and location == model.pretrained:
            return replace(resolve_repo(str(parent.folder)), name=parent.ancestors[0])
        return resolve_repo(location, revision)

    base = resolve(model.pretrained, model.revision) if model.pretrained else None
    vocabulary = resolve(*repo) if (repo := spec.tokenizer.repo_for(model)) else None
    return Inputs(parts, vocabulary, base, parent, tasks)


def _sources(name: str, spec: Recipe) -> Sources:
    with naming_part(name):
        data = resolve_source(spec.data.part(Origin), partial(usable_bytes, spec))
        return Sources(
            data, resolve_source(_holdout_origin(spec.data, own)) if (own := spec.data.holdout.source) else None
        )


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
    with on_cluster(spec.data.cluster), naming_part(*inputs.parts):
        return prepare_documents(inputs.data, inputs.holdout, spec.data, spec.prompt)


@step("preprocess", _describe_documents)
def preprocess_to_score(inputs: Inputs, spec: Recipe) -> Documents:
    """Widens a holdout that has too little unseen text to score a model on."""
    with on_cluster(spec.data.cluster), naming_part(*inputs.parts):
        return documents_to_score(inputs.data, inputs.holdout, spec.data, spec.prompt)


@step("exclude", _describe_documents)
def exclude(documents: Documents, earlier: dict[str, Documents], inputs: Inputs, spec: Recipe) -> Documents:
    """Leaves out what an earlier part of the mix has, and the tasks' questions."""
    tasks = {name: task.exam.questions for name, task in inputs.tasks.items() if task.exam.questions}
    questions = [Questions(name, [(each.shown, each.answer) for each in asked]) for name, asked in tasks.items()]
    with on_cluster(spec.data.cluster), naming_part(*inputs.parts):
        if earlier and spec.data.dedup != "none":
            documents = without_duplicates(documents, list(earlier.values()), spec.data.dedup)
        return without_questions(documents, questions) if questions else documents


@step("train-tokenizer", lambda tokenizer: summarize_tokenizer(tokenizer.counts))
def train_tokenizer(
    parts: dict[str, Documents], inputs: Inputs, spec: Recipe, given: TokenizerFiles | None = None
) -> TokenizerFiles:
    """Takes the given tokenizer, imports the recipe's, or trains one on the training split."""
    settings, prompt = spec.tokenizer, spec.prompt
    if given:
        return given
    if inputs.tokenizer:
        return imported_tokenizer(
            inputs.tokenizer, settings.all_special_tokens, settings.pattern, settings.chat_template
        )

    def sampler(split_name: SplitName, max_bytes: int) -> Iterator[pa.Array]:
        # The parts count alike, so that a change of their weights changes no token.
        for documents in parts.values():
            yield from sample_texts(documents, split_name, max_bytes // len(parts), settings.seed, prompt)

    text, size = parts.get("") or list(parts.values()), sum(each.train_bytes for each in parts.values())
    return trained_tokenizer({"text": text, "prompt": prompt}, size, settings, Unhashed(sampler))


@step("tokenize", lambda tokens: f"{tokens.train_tokens:,} tokens to train on, {tokens.holdout_tokens:,} held out")
def tokenize(documents: Documents, tokenizer: TokenizerFiles, data: Data, prompt: Prompt | None) -> TokenFiles:
    with on_cluster(data.cluster):
        return tokenizing.tokenize(documents, tokenizer, prompt, data.min_unique_tokens)


@step("mix", lambda mix: ", ".join(f"{name} {share:.0%}" for name, share in mix.shares))
def mix(parts: dict[str, TokenFiles], spec: Recipe) -> TokenFiles:
    return mixed_tokens([(name, tokens, spec.shares[name]) for name, tokens in parts.items()])


def report_data(context: Context, parts: dict[str, PreparedPart], tokenizer: TokenizerFiles) -> str:
    """Shows the data report to those who watch the run, and gives it as Markdown."""
    if not context.orchestrator:
        return ""
    reports = []
    for name, part in parts.items():
        facts = part.inputs.data, part.documents, tokenizer, part.tokens
        for line in report_lines(*facts):
            log.info("  %s%s", name and f"{name}: ", line)
        reports.append(data_report(*facts).replace("# Data report", f"# Data report{name and f': {name}'}", 1))
    context.orchestrator.show_data_report(report := "\n\n".join(reports))
    return report
