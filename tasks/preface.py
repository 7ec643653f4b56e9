"""What retraining asks the registry before it trains. All that it learns becomes ordinary inputs of the stages."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

from lmkiln.corpus.common_text import CommonText
from lmkiln.corpus.conditions import FittedCondition
from lmkiln.corpus.held_out import HeldOut
from lmkiln.corpus.holdout_rules import HoldoutRule
from lmkiln.evaluation.duel import common_rows
from lmkiln.evaluation.scores import NotComparable
from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.schema import Recipe
from lmkiln.sources.repos import Repo, resolve_repo
from lmkiln.store.artifact import Artifact
from lmkiln.tasks.cluster import fanning_out
from lmkiln.tasks.download import Inputs
from lmkiln.tasks.requests import model_request, request_tag, tokenizer_request

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Unchanged:
    run_id: str
    link: str
    verdict: str
    champion: int


@dataclass(frozen=True)
class Inheritance:
    """What a run takes over from the champion. By default nothing."""

    tokenizer: Artifact | None = None
    conditions: dict[str, FittedCondition] = field(default_factory=dict)
    weights: Repo | None = None
    plan: dict[str, Any] = field(default_factory=dict)
    rules: list[HoldoutRule] = field(default_factory=list)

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
        if not self.weights or all(map(HoldoutRule.of(documents, spec.data, spec.prompt).has_settings_of, self.rules)):
            return self
        text = CommonText(HeldOut(documents, spec.prompt), inputs.holdout or inputs.data, spec.data)
        try:
            with fanning_out(spec.data.cluster):
                common_rows(text, self.rules)
        except NotComparable:
            log.info("%s has seen nearly all of the holdout, so this run starts from the base.", self.weights.name)
            return replace(self, weights=None)
        log.warning("%s has seen part of the present holdout. Only the gate leaves that out.", self.weights.name)
        return self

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
    from lmkiln.tracking.client import connection, run_link
    from lmkiln.tracking.promotion import VERDICT_TAG
    from lmkiln.tracking.registry import champion_of

    with connection() as client:
        experiment, query = client.get_experiment_by_name(spec.name), f"tags.`{request_tag(spec, inputs)}` = 'judged'"
        runs = client.search_runs([experiment.experiment_id], query, max_results=1) if experiment else []
        if not runs or not (champion := champion_of(client, spec.name)):
            return None
    return Unchanged(runs[0].info.run_id, run_link(runs[0]), runs[0].data.tags[VERDICT_TAG], int(champion.version))


def inherit(spec: Recipe, inputs: Inputs) -> Inheritance:
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.pedigree import pedigree_of, tokenizer_of
    from lmkiln.tracking.registry import champion_of, model_folder

    with connection() as client:
        if not (champion := champion_of(client, spec.name)) or not (pedigree := pedigree_of(client, champion)):
            return Inheritance()
        name, is_warm = f"{spec.name}@{champion.version}", spec.retrain.start == "champion"
        if pedigree.tokenizer_request != tokenizer_request(spec, inputs):
            log.info("The recipe asks for another tokenizer than that of %s, so this run starts afresh.", name)
            return Inheritance(conditions=pedigree.conditions)
        kept = Inheritance(tokenizer_of(client, champion, pedigree), pedigree.conditions)
        if is_warm and pedigree.model_request == model_request(spec, inputs):
            weights = replace(resolve_repo(str(model_folder(client, champion))), name=name)
            return replace(kept, weights=weights, plan=pedigree.plan, rules=pedigree.rules)
    if is_warm:
        log.info("The recipe asks for another model than %s, so this run starts from the base.", name)
    return kept
