"""The evaluate task: export the model, then score and sample what was exported."""

from dataclasses import dataclass

from lmkiln.corpus.held_out import HeldOut
from lmkiln.evaluation.lines import bits_line
from lmkiln.evaluation.stage import evaluated
from lmkiln.models.export import exported_model
from lmkiln.recipe.schema import Recipe
from lmkiln.sources.repos import Repo
from lmkiln.store.artifact import Artifact
from lmkiln.store.keys import Unhashed
from lmkiln.tasks.stage_task import stage_task


@dataclass(frozen=True)
class Evaluated:
    model: Artifact
    evaluation: Artifact
    held_out: HeldOut

    @property
    def cached(self) -> bool:
        return self.model.cached and self.evaluation.cached


def _describe(result: Evaluated) -> str:
    counts = result.evaluation.counts
    return f"held-out loss {counts['holdout_loss']:.4f}, {bits_line(counts)}"


@stage_task("evaluate", _describe)
def evaluate(
    weights: Artifact, documents: Artifact, tokenizer: Artifact, tokens: Artifact, spec: Recipe, base: Repo | None
) -> Evaluated:
    model = exported_model(weights, tokenizer, tokens, spec.sampling, base)
    held_out = HeldOut(documents, spec.prompt, spec.data.min_unique_tokens, tokenizer)
    return Evaluated(model, evaluated(model, held_out, tokens, Unhashed(spec.train.device)), held_out)
