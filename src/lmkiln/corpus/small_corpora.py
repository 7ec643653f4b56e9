"""A holdout to score on, for a corpus so small that chance held nothing out."""

import logging

from lmkiln.corpus.preprocessing import prepare_documents
from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.schema import Data
from lmkiln.sources.source import Source
from lmkiln.store.artifact import Artifact

log = logging.getLogger(__name__)
# Each holds out all that a smaller one does. So as the data grows, no text that was trained on comes to be scored.
WIDER_FRACTIONS = (0.2, 0.4)


def documents_to_score(source: Source, holdout: Source | None, data: Data, prompt: Prompt | None) -> Artifact:
    """A fraction that the recipe sets stands."""
    documents = prepare_documents(source, holdout, data, prompt)
    for fraction in () if "fraction" in data.holdout.model_fields_set else WIDER_FRACTIONS:
        if documents.counts["holdout_bytes"]:
            break
        log.info("Nothing fell into a holdout of %g of so little data. Taking %g.", data.holdout.fraction, fraction)
        data = data.model_copy(update={"holdout": data.holdout.model_copy(update={"fraction": fraction})})
        documents = prepare_documents(source, holdout, data, prompt)
    return documents
