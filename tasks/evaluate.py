"""The evaluate task: export the model, then score and sample what was exported."""

from dataclasses import dataclass

from lmkiln.evaluation.stage import evaluated
from lmkiln.models.export import exported_model
from lmkiln.recipe.sampling import Sampling
from lmkiln.store.artifact import Artifact
from lmkiln.store.keys import Unhashed
from lmkiln.tasks.stage_task import stage_task


@dataclass(frozen=True)
class Evaluated:
    model: Artifact
    evaluation: Artifact

    @property
    def cached(self) -> bool:
        return self.model.cached and self.evaluation.cached


def _describe(result: Evaluated) -> str:
    counts = result.evaluation.counts
    return f"held-out loss {counts['holdout_loss']:.4f}, {counts['holdout_bits_per_byte']:.4f} bits per byte"


@stage_task("evaluate", _describe)
def evaluate(
    weights: Artifact, documents: Artifact, tokenizer: Artifact, tokens: Artifact, sampling: Sampling, device: str
) -> Evaluated:
    model = exported_model(weights, tokenizer, tokens, sampling)
    return Evaluated(model, evaluated(model, documents, tokens, Unhashed(device)))
