"""A holdout to score on, for a corpus so small or so repetitive that chance held no unseen text out."""

import logging
from contextlib import suppress

from lmkiln.corpus.fingerprints import Fingerprint
from lmkiln.corpus.held_out import ALL_SEEN, SCORED_BYTES, HeldOut, holdout_sample
from lmkiln.corpus.preprocessing import prepare_documents
from lmkiln.errors import KilnError
from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.schema import Data
from lmkiln.sources.source import Source
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.stage import WouldBuild

log = logging.getLogger(__name__)

# Each holds out all that a smaller one does.
WIDER_FRACTIONS = (0.2, 0.4)


def documents_to_score(source: Source, holdout: Source | None, data: Data, prompt: Prompt | None) -> Artifact:
    """A fraction that the recipe sets stands."""
    documents = prepare_documents(source, holdout, data, prompt)
    # A dry run cannot know yet, and takes the usual case.
    with suppress(WouldBuild):
        for fraction in () if holdout or "fraction" in data.holdout.model_fields_set else WIDER_FRACTIONS:
            if _is_enough(_sampled(documents, prompt)):
                break
            log.info("A holdout of %g has too little unseen text. Taking %g.", data.holdout.fraction, fraction)
            data = data.model_copy(update={"holdout": data.holdout.model_copy(update={"fraction": fraction})})
            documents = prepare_documents(source, holdout, data, prompt)
        if documents.counts["holdout_bytes"] and not _sampled(documents, prompt)["rows"]:
            raise KilnError(ALL_SEEN)
    return documents


def _sampled(documents: Artifact, prompt: Prompt | None) -> Counts:
    return holdout_sample(HeldOut(documents, prompt), Fingerprint()).counts


def _is_enough(sample: Counts) -> bool:
    unseen = sample["bytes"] - sample["seen_bytes"]
    return unseen > min(sample["seen_bytes"], SCORED_BYTES / 8)
