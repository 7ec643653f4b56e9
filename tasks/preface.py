"""What retraining asks the registry before it trains. All that it learns becomes ordinary inputs of the stages."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

from lmkiln.corpus.conditions import FittedCondition
from lmkiln.corpus.held_out import HeldOut, holdout_sample
from lmkiln.errors import KilnError
from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.schema import Recipe
from lmkiln.sources.repos import Repo, resolve_repo
from lmkiln.store.artifact import Artifact
from lmkiln.tasks.cluster import fanning_out
from lmkiln.tasks.download import Inputs
from lmkiln.tasks.evaluate import corpus_with, trained_on
from lmkiln.tasks.requests import model_request, request_tag, standing_tag, tokenizer_request

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Unchanged:
    run_id: str
    link: str
    verdict: str
    champion: int | None


@dataclass(frozen=True)
class Held:
    reason: str
    link: str
    """To the champion's run."""
    champion: int


@dataclass(frozen=True)
class Inheritance:
    """What a run takes over from the champion. By default nothing."""

    tokenizer: Artifact | None = None
    conditions: dict[str, FittedCondition] = field(default_factory=dict)
    weights: Repo | None = None
    plan: dict[str, Any] = field(default_factory=dict)

    def pinned(self, prompt: Prompt | None) -> Prompt | None:
        """With the champion's thresholds, where a condition still cuts the same column at the same percentiles."""
        if not prompt:
            return None
        cuts = {(each.column, *each.percentiles): each.thresholds for each in self.conditions.values()}
        conditions = {
            name: each.model_copy(update={"thresholds": cuts.get((each.column, *each.percentiles))})
            for name, each in prompt.conditions.items()
            if each.percentiles
        }
        return prompt.model_copy(update={"conditions": prompt.conditions | conditions})

    def if_comparable(self, documents: Artifact, inputs: Inputs, spec: Recipe) -> "Inheritance":
        """Weights that have seen all of today's holdout would pass that on, and no gate could judge their heirs."""
        if not self.weights:
            return self
        corpus = corpus_with(HeldOut(documents, spec.prompt), inputs, spec)
        if holdout_sample(corpus.held_out, trained_on(self.weights, corpus)).counts["rows"]:
            return self
        log.info("%s has seen all of the holdout, so this run starts from the base.", self.weights.name)
        return replace(self, weights=None)

    def starting(self, spec: Recipe, inputs: Inputs) -> tuple[Recipe, Inputs]:
        if not self.weights:
            return spec, inputs
        log.info("Going on from the weights of %s.", self.weights.name)
        return spec if spec.model.pretrained else self._with_champions_plan(spec), replace(inputs, model=self.weights)

    def _with_champions_plan(self, spec: Recipe) -> Recipe:
        """With the gentle defaults of fine-tuning, a small model would fall behind one that starts from scratch."""
        train, names = spec.train, ["optimizer", "batch_size"]
        names += ["lr"] if train.optimizer in (None, self.plan["optimizer"]) else []
        names += [] if train.epochs or train.minutes else ["steps"]
        train = train.model_copy(update={name: getattr(train, name) or self.plan[name] for name in names})
        model = spec.model.model_copy(update={"context_length": self.plan["context_length"]})
        return spec.model_copy(update={"model": model, "train": train})


def find_unchanged(spec: Recipe, inputs: Inputs) -> Unchanged | None:
    """A verdict against another champion no longer stands, unless a person has since decided on that very model."""
    from lmkiln.tracking.client import connection, find_experiment, run_link
    from lmkiln.tracking.promotion import OVERRIDE_TAG, ROLLED_BACK_TO, VERDICT_TAG
    from lmkiln.tracking.registry import STAGE_OF, champion_of, restore_if_lost

    with connection() as client:
        champion, tag = champion_of(client, spec.name), request_tag(spec, inputs)
        for part in STAGE_OF if champion else ():
            restore_if_lost(client, champion, part)
        experiment = find_experiment(client, spec.name)
        runs = client.search_runs([experiment.experiment_id], f"tags.`{tag}` != ''") if experiment else []
    number = int(champion.version) if champion else None
    for run in runs:
        is_decided = run.data.tags.get(OVERRIDE_TAG, "").startswith(ROLLED_BACK_TO)
        if (
            run.data.tags[tag] == standing_tag(number)
            or is_decided
            or (champion and champion.run_id == run.info.run_id)
        ):
            return Unchanged(run.info.run_id, run_link(run), run.data.tags[VERDICT_TAG], number)
    return None


def screen(spec: Recipe, inputs: Inputs, documents: Artifact) -> Held | None:
    from lmkiln.evaluation.contender import Contender
    from lmkiln.evaluation.screening import Screening
    from lmkiln.tasks.records import record_for
    from lmkiln.tracking.client import connection, run_link
    from lmkiln.tracking.registry import STAGE_OF, WEIGHTS_TAG, champion_of, model_folder, stored_copy

    with connection() as client, fanning_out(spec.data.cluster):
        if not (champion := champion_of(client, spec.name)) or WEIGHTS_TAG not in champion.tags:
            return None
        # What a run has looked up is not pruned, so the champion can be restored.
        for part in STAGE_OF:
            stored_copy(champion, part)
        corpus = corpus_with(HeldOut(documents, spec.prompt), inputs, spec)
        model, record = Contender.exported(model_folder(client, champion)), record_for(client, champion, corpus)
        reason = Screening(corpus, record).reason_to_hold(model, spec.train.device)
        return Held(reason, run_link(client.get_run(champion.run_id)), int(champion.version)) if reason else None


def warn_if_held(spec: Recipe, inputs: Inputs, documents: Artifact) -> None:
    """For a person who means it. A champion whose files are lost must not keep its successor from training."""
    try:
        if not find_unchanged(spec, inputs) and (held := screen(spec, inputs, documents)):
            log.warning("%s A scheduled run would stop here.", held.reason)
    except KilnError as error:
        log.warning("%s", error)


def inherit(spec: Recipe, inputs: Inputs) -> Inheritance:
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.lineage import lineage_of, tokenizer_of
    from lmkiln.tracking.registry import champion_of, model_folder

    with connection() as client:
        if not (champion := champion_of(client, spec.name)) or not (lineage := lineage_of(client, champion)):
            return Inheritance()
        name, is_warm = f"{spec.name}@{champion.version}", spec.retrain.start == "champion"
        if lineage.tokenizer_request != tokenizer_request(spec, inputs):
            log.info("The recipe asks for another tokenizer than that of %s, so this run starts afresh.", name)
            return Inheritance(conditions=lineage.conditions)
        kept = Inheritance(tokenizer_of(client, champion, lineage), lineage.conditions)
        if is_warm and lineage.model_request == model_request(spec, inputs):
            weights = replace(resolve_repo(str(model_folder(client, champion))), name=name)
            return replace(kept, weights=weights, plan=lineage.plan)
    if is_warm:
        log.info("The recipe asks for another model than %s, so this run starts from the base.", name)
    return kept
