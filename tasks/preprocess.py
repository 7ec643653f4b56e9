"""The preprocess task: sources to cleaned documents, each on one side of the holdout."""

from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.schema import Data
from lmkiln.store.artifact import Artifact
from lmkiln.tasks.cluster import fanning_out
from lmkiln.tasks.download import Inputs
from lmkiln.tasks.stage_task import stage_task
from lmkiln.wording import counted


def _describe(documents: Artifact) -> str:
    kept, dropped = documents.counts["documents"], documents.counts["documents_in"] - documents.counts["documents"]
    return counted(kept, "document") + (f", {dropped:,} dropped" if dropped else "")


@stage_task("preprocess", _describe)
def preprocess(inputs: Inputs, data: Data, prompt: Prompt | None, to_score: bool = False) -> Artifact:
    """`to_score` if a model is to be trained or evaluated, which takes a holdout."""
    from lmkiln.corpus.preprocessing import prepare_documents
    from lmkiln.corpus.small_corpora import documents_to_score

    with fanning_out(data.cluster):
        return (documents_to_score if to_score else prepare_documents)(inputs.data, inputs.holdout, data, prompt)
