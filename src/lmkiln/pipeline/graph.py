"""The graph, written once. Flows run it, `plan` looks it up, and `inspect` and the exports walk its first steps."""

import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lmkiln.data.documents import Documents
from lmkiln.data.tokens import TokenFiles
from lmkiln.exports.gguf_export import check_convertible
from lmkiln.models.checking import check_architecture
from lmkiln.pipeline.context import Context, Stages, Step, Unbuilt, step
from lmkiln.pipeline.evaluation import Evaluated, evaluate, needs_reference, score_rivals
from lmkiln.pipeline.exporting import Exported, check_exporting, export
from lmkiln.pipeline.model_names import name_and_label
from lmkiln.pipeline.parents import parent_recipe
from lmkiln.pipeline.preparation import (
    Inputs,
    Prepared,
    PreparedPart,
    download,
    exclude,
    mix,
    naming_part,
    preprocess,
    preprocess_to_score,
    report_data,
    tokenize,
    train_tokenizer,
)
from lmkiln.pipeline.publishing import check_publishing, find_publication, publish_champion
from lmkiln.pipeline.replay import plan_replay
from lmkiln.pipeline.training import TrackedRun, assist, score_reference, train
from lmkiln.pipeline.warm_start import COLD, WarmStart
from lmkiln.publishing.release import Published
from lmkiln.recipe.model import Model, Shape, Tokenizer
from lmkiln.recipe.schema import Recipe
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import resolve_repo
from lmkiln.tokenizer.stages import TokenizerFiles
from lmkiln.training.objectives import check_objective
from lmkiln.training.stage import TrainedWeights

if TYPE_CHECKING:
    from lmkiln.pipeline.registration import Entry, Registered

log = logging.getLogger(__name__)
Preprocess = Step[[Inputs, Recipe], Documents]


@dataclass(frozen=True)
class Candidate:
    weights: TrainedWeights
    evaluated: Evaluated
    warm: WarmStart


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
def register(result: Evaluated, weights: TrainedWeights, data: Prepared, warm: WarmStart, spec: Recipe) -> "Registered":
    return _entry(result, weights, data, warm, spec).register()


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
    if parent := parent_recipe(spec):
        check_recipe(parent)


def prepare(context: Context, spec: Recipe, split: Preprocess = preprocess_to_score) -> Prepared:
    return prepare_from(context, spec, context.run(download, spec), COLD, split)


def prepare_from(
    context: Context, spec: Recipe, inputs: Inputs, warm: WarmStart, split: Preprocess = preprocess_to_score
) -> Prepared:
    documents, recipes = _read_parts(context, spec, inputs, split), spec.parts
    tokenizer = context.run(train_tokenizer, documents, inputs, spec, warm.tokenizer)
    parts = {}
    for name, part in recipes.items():
        with naming_part(name):
            tokens = context.run(tokenize, documents[name], tokenizer, part.data, warm.pinned(spec.prompt))
        parts[name] = PreparedPart(name, part, inputs.of(name), documents[name], tokens)
    if spec.data.mix:
        tokens = context.run(mix, {name: part.tokens for name, part in parts.items()}, spec)
    return Prepared(inputs, parts, tokenizer, tokens, report_data(context, parts, tokenizer))


def _read_parts(context: Context, spec: Recipe, inputs: Inputs, split: Preprocess) -> dict[str, Documents]:
    read: dict[str, Documents] = {}
    kept = {}
    for name, part in spec.parts.items():
        documents = context.run(split, inputs.of(name), part)
        has_more_to_lose = spec.evaluate.tasks or (read and part.data.dedup != "none")
        kept[name] = (
            context.run(exclude, documents, dict(read), inputs.of(name), part) if has_more_to_lose else documents
        )
        read[name] = documents
    return kept


def train_candidate(context: Context, spec: Recipe, data: Prepared, warm: WarmStart = COLD) -> Candidate:
    warm, planned, tokens = _choose_start(context, spec, data, warm.if_comparable(data))
    start = replace(data.inputs, model=warm.weights) if warm.weights else data.inputs
    if spec.export.gguf and not context.dry_run:
        check_convertible(data.tokens, data.tokenizer, start.model, planned.model.part(Shape))
    facts = data.tokens, data.tokenizer, data.inputs, spec
    tested = context.run(score_rivals, *facts) if spec.evaluate.tasks else None
    reference = context.run(score_reference, *facts) if needs_reference(data.tokens, spec) else None
    with TrackedRun(context, spec.name, data) as tracked:
        weights = context.run(train, tokens, data.tokenizer, start, reference, planned, tracked)
        evaluated = context.run(evaluate, weights, data, start.model, tested, spec)
        tracked.log_results(weights, evaluated)
    return Candidate(weights, evaluated, warm)


def _choose_start(
    context: Context, spec: Recipe, data: Prepared, warm: WarmStart
) -> tuple[WarmStart, Recipe, TokenFiles]:
    """The weights to start from, the settings that go with them, and the tokens to train on."""
    if not warm.weights:
        return warm, spec, data.tokens
    if not warm.history:
        log.info("Going on from the weights of %s.", warm.weights.name)
        return warm, warm.planned(spec), data.tokens
    if tokens := (replay := context.run(plan_replay, data.tokens, data, warm, spec)).tokens:
        return warm, replay.planned(spec, warm.history), tokens
    return replace(warm, weights=None), spec, data.tokens


def deliver(context: Context, spec: Recipe, data: Prepared, candidate: Candidate) -> Trained:
    registered = context.run(register, candidate.evaluated, candidate.weights, data, candidate.warm, spec)
    if context.orchestrator and not registered.cached:
        context.orchestrator.announce(
            spec.name, registered.outcome, registered.version, registered.verdict, registered.link
        )
    exported = context.run(export, registered, spec) if spec.export.gguf else None
    is_published = spec.publish.repo and registered.champion
    published = context.run(publish, exported or registered, spec) if is_published else None
    return Trained(candidate, registered, exported, published)


def train_model(context: Context, spec: Recipe, data: Prepared, warm: WarmStart = COLD) -> Trained:
    return deliver(context, spec, data, train_candidate(context, spec, data, warm))


def lend_ranks(context: Context, spec: Recipe, data: Prepared) -> None:
    context.run(assist, data.tokens, data.tokenizer, data.inputs, spec)


def plan(spec: Recipe) -> Stages:
    check_exporting(spec)
    context = Context(dry_run=True)
    parent = parent_recipe(spec)
    if parent and (pending := [name for name, stage in plan(parent).items() if stage["status"] != "cached"]):
        context.stages["parent"] = {"status": "would run", "reason": f"{parent.name} has yet to {pending[0]}"}
    inputs: Any = Unbuilt() if context.stages else context.run(download, spec)
    train_model(context, spec, data := prepare_from(context, spec, inputs, COLD))
    base, tokens = (None if isinstance(each, Unbuilt) else each for each in (data.inputs.model, data.tokens))
    if not base and (location := spec.model.pretrained) and not parent and not name_and_label(location):
        # The memory follows from the base alone, so it is known before any data is fetched.
        base = resolve_repo(location, spec.model.revision)
    if context.stages["train"]["status"] != "cached" and (base or tokens):
        # It imports torch, which a cached training need not wait for.
        from lmkiln.training.forecast import forecast

        context.stages["train"]["expected"] = forecast(spec, base, tokens)  # type: ignore[arg-type]
    return context.stages


def corpora_of(
    spec: Recipe, with_tokenizer: bool = True, split: Preprocess = preprocess
) -> tuple[Inputs, dict[str, Documents], TokenizerFiles | None]:
    """Without the tokenizer, local data needs no network. A filter that counts tokens brings it all the same."""
    context, wanted = Context(), with_tokenizer or any(part.data.min_unique_tokens for part in spec.parts.values())
    bare = spec.model_copy(update={"tokenizer": Tokenizer(), "model": Model()})
    documents = _read_parts(context, spec, inputs := context.run(download, spec if wanted else bare), split)
    return inputs, documents, context.run(train_tokenizer, documents, inputs, spec) if wanted else None


def corpus_of(spec: Recipe, with_tokenizer: bool = True) -> tuple[Inputs, Documents, TokenizerFiles | None]:
    """For what has no place for weights."""
    if spec.data.mix:
        raise KilnError(
            "This takes one data.source, and cannot keep the weights of data.mix. Name a recipe for one part."
        )
    inputs, documents, tokenizer = corpora_of(spec, with_tokenizer)
    return inputs, documents[""], tokenizer
