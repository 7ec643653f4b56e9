"""The evaluate step: exports the model, then scores what was exported on each part's holdout and on the tasks."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lmkiln.data.fingerprints import Fingerprint, union
from lmkiln.data.holdout import HeldOut, HoldoutSample, holdout_sample, sample_rows
from lmkiln.data.mixing import lead_part
from lmkiln.data.rereading import Corpus
from lmkiln.data.tokens import TokenFiles
from lmkiln.evaluation.comparison import as_scores
from lmkiln.evaluation.preferences import Preferences
from lmkiln.evaluation.scored_model import ScoredModel
from lmkiln.evaluation.stage import Evaluation, evaluated, evaluated_base
from lmkiln.evaluation.summary_text import bits_line
from lmkiln.evaluation.tasks.kinds import TaskScore, task_scores
from lmkiln.models.export import ExportedModel, exported_model
from lmkiln.pipeline.context import Unbuilt, step
from lmkiln.pipeline.data_records import corpus_with, trained_on
from lmkiln.pipeline.preparation import Inputs, Prepared
from lmkiln.recipe.schema import Recipe
from lmkiln.runtime.formatting import counted
from lmkiln.sources.repos import Repo, resolve_repo
from lmkiln.store.checksums import value_checksum
from lmkiln.store.stage import Unhashed, fingerprint
from lmkiln.tokenizer.stages import TokenizerFiles
from lmkiln.training.objectives import NEXT_TOKEN, choose_objective
from lmkiln.training.stage import TrainedWeights

if TYPE_CHECKING:
    from lmkiln.tracking.registry import MlflowClient, ModelVersion

log = logging.getLogger(__name__)
Scores = dict[str, float]


@dataclass(frozen=True)
class ScoredPart:
    corpus: Corpus
    share: float
    elsewhere: Fingerprint
    """What the model was trained on beside this part: its initial weights' text, and the other parts'."""
    sample: HoldoutSample
    scores: Evaluation
    base: Evaluation | None


@dataclass(frozen=True)
class Evaluated:
    model: ExportedModel
    parts: dict[str, ScoredPart]
    lead: ScoredPart
    """The part whose evaluation has the samples."""
    learned_preferences: bool
    tasks: Scores
    base_tasks: Scores
    key: str
    """Another key is another MLflow run."""

    @property
    def evaluation(self) -> Evaluation:
        return self.lead.scores

    def mean(self, value_of: Callable[[ScoredPart], float]) -> float:
        return sum(part.share * value_of(part) for part in self.parts.values())

    @property
    def bits_per_byte(self) -> float:
        return self.mean(lambda part: part.scores.holdout_bits_per_byte)

    @property
    def base_bits_per_byte(self) -> float | None:
        return self.mean(lambda part: part.base.holdout_bits_per_byte if part.base else 0) if self.lead.base else None

    @cached_property
    def preferences(self) -> Preferences | None:
        if not (self.learned_preferences and self.lead.base):
            return None
        ours, theirs = (as_scores(each.scores) for each in (self.lead.scores, self.lead.base))
        return Preferences.of(sample_rows(self.lead.sample), ours, theirs)

    @property
    def metrics(self) -> Scores:
        own = {
            "holdout_loss": self.mean(lambda part: part.scores.holdout_loss),
            "holdout_bits_per_byte": self.bits_per_byte,
        }
        return own | (self.preferences.metrics if self.preferences else {})

    def breakdown(self, weights: TrainedWeights) -> dict[str, Any]:
        """The scores on the tasks, and those of a mix's parts."""
        sources = {
            name: {
                "holdout_bits_per_byte": part.scores.holdout_bits_per_byte,
                "base_bits_per_byte": part.base.holdout_bits_per_byte if part.base else None,
                "trained_tokens": weights.tokens_of(name),
            }
            for name, part in self.parts.items()
            if name
        }
        return {"sources": sources, "tasks": self.tasks, "base_tasks": self.base_tasks}

    @property
    def cached(self) -> bool:
        return self.model.cached and all(part.scores.cached for part in self.parts.values())


def needs_reference(tokens: TokenFiles | Unbuilt, spec: Recipe) -> bool:
    """Stops the run if the objective does not fit the data. Before the data is read, only the recipe can tell."""
    if isinstance(tokens, Unbuilt):
        return spec.train.objective not in (None, NEXT_TOKEN)
    return choose_objective(spec.train, tokens.feedback, has_base=bool(spec.model.pretrained)) != NEXT_TOKEN


@dataclass(frozen=True)
class Tested:
    base: Scores
    takers: list[str]
    cached: bool


@step("tasks", lambda result: " and ".join(result.takers) or "no model can take them yet")
def score_rivals(tokens: TokenFiles, tokenizer: TokenizerFiles, inputs: Inputs, spec: Recipe) -> Tested:
    """The base and the champion take the tasks before training, so that a task which fails stops the run early."""
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.registry import champion_of

    base, length = {}, spec.model.context_length
    if inputs.model:
        model, identity = ScoredModel.base(inputs.model, tokenizer, tokens, length), [inputs.model, tokenizer, length]
        base = task_scores(model, [*identity, tokens.is_chat], inputs.tasks, spec.train.device)
    with connection() as client:
        champion = champion_of(client, spec.name)
        found = {"the base": base, "the champion": version_scores(client, champion, inputs, spec) if champion else {}}
    takers = [name for name, scores in found.items() if scores]
    cached = all(each.cached for scores in found.values() for each in scores.values())
    return Tested(numbers(base), takers, cached)


def version_scores(
    client: "MlflowClient", version: "ModelVersion", inputs: Inputs, spec: Recipe
) -> dict[str, TaskScore]:
    """Of one that lmkiln registered. They are those that it had as a candidate, if the tasks are the same."""
    from lmkiln.tracking.registry import CHECKSUM_TAG, model_folder

    if not inputs.tasks or CHECKSUM_TAG not in version.tags:
        return {}
    model = ScoredModel.exported(model_folder(client, version))
    return task_scores(model, version.tags[CHECKSUM_TAG], inputs.tasks, spec.train.device)


def numbers(scores: dict[str, TaskScore]) -> Scores:
    return {name: each.score for name, each in scores.items()}


def _describe(result: Evaluated) -> str:
    base = f", its base {result.base_bits_per_byte:.4f}" if result.base_bits_per_byte else ""
    share = result.mean(lambda part: part.sample.seen_bytes / part.sample.bytes)
    seen = f"; {share:.0%} of the holdout was trained on too, and is not scored" if share >= 0.005 else ""
    bits = bits_line(result.evaluation.counts | result.metrics)
    tasks = f"; {counted(len(result.tasks), 'task')}" if result.tasks else ""
    return f"held-out loss {result.metrics['holdout_loss']:.4f}, {bits}{base}{seen}{tasks}"


@step("evaluate", _describe)
def evaluate(
    weights: TrainedWeights, data: Prepared, start: Repo | None, tested: Tested | None, spec: Recipe
) -> Evaluated:
    """`start` is the model that training began with."""
    model = exported_model(weights, data.tokenizer, data.tokens, spec.sampling, start)
    lead = lead_part({name: part.tokens for name, part in data.parts.items()})
    parts = {name: _score_part(model, data, name, name == lead, start, spec) for name in data.parts}
    tasks = task_scores(ScoredModel.exported(model.path), model.checksum, data.inputs.tasks, spec.train.device)
    keys = [part.scores.key for part in parts.values()]
    key = value_checksum([keys, fingerprint(data.inputs.tasks)])[:32] if tasks or len(keys) > 1 else keys[0]
    is_preferences = needs_reference(data.tokens, spec)
    return Evaluated(model, parts, parts[lead], is_preferences, numbers(tasks), tested.base if tested else {}, key)


def _score_part(
    model: ExportedModel, data: Prepared, name: str, is_lead: bool, start: Repo | None, spec: Recipe
) -> ScoredPart:
    part, device = data.parts[name], Unhashed(spec.train.device)
    held_out = HeldOut(part.documents, spec.prompt, part.spec.data.min_unique_tokens, data.tokenizer)
    corpus = corpus_with(held_out, part.inputs, part.spec)
    others = (HeldOut(each.documents, None).fingerprints["train"] for each in data.parts.values() if each is not part)
    beside = union(others)
    elsewhere = trained_on(start, corpus) | beside if start else beside
    if not (sample := holdout_sample(held_out, elsewhere)).rows and start:
        log.warning("%s was trained on all of this holdout, so the score flatters.", start.name)
        sample = holdout_sample(held_out, beside)

    def scores_of(repo: Repo) -> Evaluation:
        return evaluated_base(repo, data.tokenizer, part.tokens, model.context_length, held_out, sample, device)

    with part.naming():
        scores = (
            evaluated(model, held_out, sample, part.tokens, device)
            if is_lead
            else scores_of(resolve_repo(str(model.path)))
        )
    return ScoredPart(
        corpus, spec.shares[name], elsewhere, sample, scores, scores_of(base) if (base := data.inputs.model) else None
    )
