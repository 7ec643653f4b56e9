"""What retraining asks the registry before it trains. All that it learns becomes ordinary inputs of the stages."""

import logging
from dataclasses import dataclass, field, replace

from lmkiln.corpus.conditions import FittedCondition
from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.schema import Recipe
from lmkiln.sources.repos import Repo, resolve_repo
from lmkiln.store.artifact import Artifact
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
    context_length: int | None = None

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

    def starting(self, spec: Recipe, inputs: Inputs) -> tuple[Recipe, Inputs]:
        """A warm start is a fine-tuning, but keeps the context and the optimizer that the recipe's numbers are for."""
        if not self.weights:
            return spec, inputs
        optimizer = spec.train.optimizer or (None if spec.model.pretrained else "muon")
        model = spec.model.model_copy(update={"context_length": self.context_length})
        train = spec.train.model_copy(update={"optimizer": optimizer})
        return spec.model_copy(update={"model": model, "train": train}), replace(inputs, model=self.weights)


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
            log.info("Going on from the weights of %s.", name)
            weights = replace(resolve_repo(str(model_folder(client, champion))), name=name)
            return replace(kept, weights=weights, context_length=pedigree.context_length)
    if is_warm:
        log.info("The recipe asks for another model than %s, so this run starts from the base.", name)
    return kept
