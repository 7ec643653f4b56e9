"""The evaluate task: export the model, then score and sample what was exported."""

import logging
from dataclasses import dataclass

from lmkiln.corpus.fingerprints import Fingerprint
from lmkiln.corpus.framing import FRAMING_FILE
from lmkiln.corpus.held_out import HeldOut, holdout_sample
from lmkiln.corpus.rereading import Corpus
from lmkiln.evaluation.lines import bits_line
from lmkiln.evaluation.stage import evaluated, evaluated_base
from lmkiln.models.export import exported_model
from lmkiln.models.files import fetch_model
from lmkiln.recipe.schema import Recipe
from lmkiln.sources.repos import Repo
from lmkiln.store.artifact import Artifact
from lmkiln.store.keys import Unhashed
from lmkiln.tasks.download import Inputs
from lmkiln.tasks.stage_task import stage_task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluated:
    model: Artifact
    evaluation: Artifact
    base_bits_per_byte: float | None
    corpus: Corpus
    sample: Artifact
    ancestors: Fingerprint
    """What its first weights were trained on."""

    @property
    def cached(self) -> bool:
        return self.model.cached and self.evaluation.cached


def _describe(result: Evaluated) -> str:
    counts = result.evaluation.counts
    base = f", its base {result.base_bits_per_byte:.4f}" if result.base_bits_per_byte else ""
    share = result.sample.counts["seen_bytes"] / result.sample.counts["bytes"]
    seen = f"; {share:.0%} of the holdout was trained on too, and is not scored" if share >= 0.005 else ""
    return f"held-out loss {counts['holdout_loss']:.4f}, {bits_line(counts)}{base}{seen}"


@stage_task("evaluate", _describe)
def evaluate(
    weights: Artifact,
    documents: Artifact,
    tokenizer: Artifact,
    tokens: Artifact,
    inputs: Inputs,
    start: Repo | None,
    spec: Recipe,
) -> Evaluated:
    """`start` is the model whose weights the training began with."""
    model, device = exported_model(weights, tokenizer, tokens, spec.sampling, start), Unhashed(spec.train.device)
    held_out = HeldOut(documents, spec.prompt, spec.data.min_unique_tokens, tokenizer)
    corpus = corpus_with(held_out, inputs, spec)
    ancestors = trained_on(start, corpus) if start else Fingerprint()
    if not (sample := holdout_sample(held_out, ancestors)).counts["rows"] and start:
        log.warning("%s was trained on all of this holdout, so the score flatters.", start.name)
        sample = holdout_sample(held_out, Fingerprint())
    evaluation, base = evaluated(model, held_out, sample, tokens, device), None
    if inputs.model:
        scores = evaluated_base(
            inputs.model, tokenizer, tokens, model.counts["context_length"], held_out, sample, device
        )
        base = scores.counts["holdout_bits_per_byte"]
    return Evaluated(model, evaluation, base, corpus, sample, ancestors)


def corpus_with(held_out: HeldOut, inputs: Inputs, spec: Recipe) -> Corpus:
    return Corpus(held_out, list(filter(None, [inputs.data, inputs.holdout])), spec.data)


def trained_on(model: Repo, today: Corpus) -> Fingerprint:
    """Empty unless it is a registered version. What a third party's model has seen cannot be known."""
    if FRAMING_FILE not in model.files:
        return Fingerprint()
    from lmkiln.tasks.records import record_for
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.lineage import version_with_weights

    with connection() as client:
        version = version_with_weights(client, fetch_model(model))
        return record_for(client, version, today).trained if version else Fingerprint()
