"""What retraining takes over from the champion. All of it becomes ordinary inputs of the stages."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

from lmkiln.data.holdout import HeldOut, holdout_sample
from lmkiln.data.templates import FittedCondition
from lmkiln.evaluation.data_record import BaseRun, Records
from lmkiln.pipeline.data_records import corpus_with, trained_on
from lmkiln.pipeline.preparation import Inputs, Prepared
from lmkiln.pipeline.request_keys import model_request, recipe_request, tokenizer_request
from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.schema import Recipe
from lmkiln.sources.repos import Repo, resolve_repo
from lmkiln.tokenizer.stages import TokenizerFiles

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class History:
    """What `retrain.start: auto` needs to know of the champion."""

    base_run: BaseRun
    records: Records
    file_sizes: dict[str, dict[str, int]]


@dataclass(frozen=True)
class WarmStart:
    """What a run takes over from the champion. By default nothing."""

    tokenizer: TokenizerFiles | None = None
    conditions: dict[str, FittedCondition] = field(default_factory=dict)
    weights: Repo | None = None
    plan: dict[str, Any] = field(default_factory=dict)
    history: History | None = None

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

    def if_comparable(self, data: Prepared) -> "WarmStart":
        """Weights that have seen all of today's holdout would pass that on, and no gate could judge their heirs."""
        if not self.weights:
            return self
        corpora = (
            corpus_with(HeldOut(each.documents, each.spec.prompt), each.inputs, each.spec)
            for each in data.parts.values()
        )
        if all(holdout_sample(corpus.held_out, trained_on(self.weights, corpus)).rows for corpus in corpora):
            return self
        log.info("%s has seen all of the holdout, so this run starts from the base.", self.weights.name)
        return replace(self, weights=None)

    def planned(self, spec: Recipe) -> Recipe:
        return self._with_champions_plan(spec) if self.weights and not spec.model.pretrained else spec

    def _with_champions_plan(self, spec: Recipe) -> Recipe:
        """With the gentle defaults of fine-tuning, a small model would fall behind one that starts from scratch."""
        train, names = spec.train, ["optimizer", "batch_size"]
        names += ["lr"] if train.optimizer in (None, self.plan["optimizer"]) else []
        names += [] if train.epochs or train.minutes else ["steps"]
        train = train.model_copy(update={name: getattr(train, name) or self.plan[name] for name in names})
        model = spec.model.model_copy(update={"context_length": self.plan["context_length"]})
        return spec.model_copy(update={"model": model, "train": train})


COLD = WarmStart()


def find_warm_start(spec: Recipe, inputs: Inputs) -> WarmStart:
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.lineage import lineage_of, records_of, tokenizer_of
    from lmkiln.tracking.registry import champion_of, model_folder

    with connection() as client:
        if not (champion := champion_of(client, spec.name)) or not (lineage := lineage_of(client, champion)):
            return WarmStart()
        name, is_warm = f"{spec.name}@{champion.version}", spec.retrain.start != "base"
        if lineage.tokenizer_request != tokenizer_request(spec, inputs):
            log.info("The recipe asks for another tokenizer than that of %s, so this run starts afresh.", name)
            return WarmStart(conditions=lineage.conditions)
        kept = WarmStart(tokenizer_of(client, champion, lineage), lineage.conditions)
        if is_warm and lineage.model_request == model_request(spec, inputs):
            weights = replace(resolve_repo(str(model_folder(client, champion))), name=name)
            if spec.retrain.start == "champion":
                return replace(kept, weights=weights, plan=lineage.plan)
            records = records_of(client, champion)
            if lineage.base_run and {each.recipe for each in records.values()} == {recipe_request(spec, inputs)}:
                return replace(kept, weights=weights, history=History(lineage.base_run, records, lineage.file_sizes))
    if is_warm:
        log.info("The recipe is not that of %s, so this run starts from the base.", name)
    return kept
