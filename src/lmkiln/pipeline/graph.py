"""The graph, written once. Flows run it, `plan` looks it up, and `inspect` and the exports walk its first steps."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lmkiln.data.documents import Documents
from lmkiln.data.tokens import TokenFiles
from lmkiln.exports.gguf_export import check_convertible
from lmkiln.models.checking import check_architecture
from lmkiln.pipeline.context import Context, Stages, Step, Unbuilt, step
from lmkiln.pipeline.exporting import Exported, check_exporting, export
from lmkiln.pipeline.preparation import (
    Inputs,
    download,
    preprocess,
    preprocess_to_score,
    report_data,
    tokenize,
    train_tokenizer,
)
from lmkiln.pipeline.publishing import check_publishing, find_publication, publish_champion
from lmkiln.pipeline.training import Evaluated, TrackedRun, assist, evaluate, needs_reference, score_reference, train
from lmkiln.pipeline.warm_start import COLD, WarmStart
from lmkiln.publishing.release import Published
from lmkiln.recipe.model import Model, Shape, Tokenizer
from lmkiln.recipe.schema import Recipe
from lmkiln.tokenizer.stages import TokenizerFiles
from lmkiln.training.objectives import check_objective
from lmkiln.training.stage import TrainedWeights

if TYPE_CHECKING:
    from lmkiln.pipeline.registration import Entry, Registered

Preprocess = Step[[Inputs, Recipe], Documents]


@dataclass(frozen=True)
class Prepared:
    inputs: Inputs
    documents: Documents
    tokenizer: TokenizerFiles
    tokens: TokenFiles
    report: str
    warm_start: WarmStart


@dataclass(frozen=True)
class Candidate:
    weights: TrainedWeights
    evaluated: Evaluated


@dataclass(frozen=True)
class Trained:
    candidate: Candidate
    registered: "Registered"
    exported: Exported | None
    published: Published | None


def _entry(*parts: Any) -> "Entry":
    # Its module imports MLflow, which a dry run that ends earlier need not wait for.
    from lmkiln.pipeline.registration import Entry

    return Entry(*parts)


@step("register", lambda result: f"version {result.version}, {result.outcome}", lambda *parts: _entry(*parts).look_up())
def register(
    result: Evaluated, weights: TrainedWeights, tokenizer: TokenizerFiles, spec: Recipe, inputs: Inputs
) -> "Registered":
    return _entry(result, weights, tokenizer, spec, inputs).register()


@step("publish", str, lambda after, spec: find_publication(spec.name, spec.publish))
def publish(after: object, spec: Recipe) -> Published:
    """`after` is the result of the step that may have changed the champion."""
    return publish_champion(spec.name, spec.publish)


def check_recipe(spec: Recipe) -> None:
    """What would otherwise fail only after the data is prepared, or the model trained."""
    check_architecture(spec.model.part(Shape))
    check_objective(spec.train)
    check_exporting(spec)
    check_publishing(spec.publish)


def prepare(context: Context, spec: Recipe, split: Preprocess = preprocess_to_score) -> Prepared:
    return prepare_from(context, spec, context.run(download, spec), COLD, split)


def prepare_from(
    context: Context, spec: Recipe, inputs: Inputs, warm: WarmStart, split: Preprocess = preprocess_to_score
) -> Prepared:
    documents = context.run(split, inputs, spec)
    tokenizer = context.run(train_tokenizer, documents, inputs, spec, warm.tokenizer)
    tokens = context.run(tokenize, documents, tokenizer, spec.data, warm.pinned(spec.prompt))
    report = report_data(context, inputs, documents, tokenizer, tokens)
    return Prepared(inputs, documents, tokenizer, tokens, report, warm.if_comparable(documents, inputs, spec))


def train_candidate(context: Context, spec: Recipe, data: Prepared) -> Candidate:
    planned, start = data.warm_start.starting(spec, data.inputs)
    if spec.export.gguf and not context.dry_run:
        check_convertible(data.tokens, data.tokenizer, start.model, planned.model.part(Shape))
    has_reference = needs_reference(data.tokens, spec)
    reference = context.run(score_reference, data.tokens, data.tokenizer, data.inputs, spec) if has_reference else None
    with TrackedRun(context, spec.name, data.report) as tracked:
        weights = context.run(train, data.tokens, data.tokenizer, start, reference, planned, tracked)
        evaluated = context.run(
            evaluate, weights, data.documents, data.tokenizer, data.tokens, data.inputs, start.model, spec
        )
        tracked.log_results(weights, evaluated)
    return Candidate(weights, evaluated)


def deliver(context: Context, spec: Recipe, data: Prepared, candidate: Candidate) -> Trained:
    registered = context.run(register, candidate.evaluated, candidate.weights, data.tokenizer, spec, data.inputs)
    if context.orchestrator and not registered.cached:
        context.orchestrator.announce(
            spec.name, registered.outcome, registered.version, registered.verdict, registered.link
        )
    exported = context.run(export, registered, spec) if spec.export.gguf else None
    is_published = spec.publish.repo and registered.champion
    published = context.run(publish, exported or registered, spec) if is_published else None
    return Trained(candidate, registered, exported, published)


def train_model(context: Context, spec: Recipe, data: Prepared) -> Trained:
    return deliver(context, spec, data, train_candidate(context, spec, data))


def lend_ranks(context: Context, spec: Recipe, data: Prepared) -> None:
    context.run(assist, data.tokens, data.tokenizer, data.inputs, spec)


def plan(spec: Recipe) -> Stages:
    check_exporting(spec)
    context = Context(dry_run=True)
    train_model(context, spec, data := prepare(context, spec))
    base, tokens = (None if isinstance(each, Unbuilt) else each for each in (data.inputs.model, data.tokens))
    if context.stages["train"]["status"] != "cached" and (base or tokens):
        # It imports torch, which a cached training need not wait for.
        from lmkiln.training.forecast import forecast

        context.stages["train"]["expected"] = forecast(spec, base, tokens)  # type: ignore[arg-type]
    return context.stages


def corpus_of(
    spec: Recipe, with_tokenizer: bool = True, split: Preprocess = preprocess
) -> tuple[Inputs, Documents, TokenizerFiles | None]:
    """Without the tokenizer, local data needs no network. A filter that counts tokens brings it all the same."""
    context, wanted = Context(), with_tokenizer or spec.data.min_unique_tokens
    inputs = context.run(
        download, spec if wanted else spec.model_copy(update={"tokenizer": Tokenizer(), "model": Model()})
    )
    documents = context.run(split, inputs, spec)
    return inputs, documents, context.run(train_tokenizer, documents, inputs, spec) if wanted else None
