"""The tokenize task: documents to token files, with their loss masks."""

from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.schema import Data
from lmkiln.store.artifact import Artifact
from lmkiln.tasks.cluster import fanning_out
from lmkiln.tasks.stage_task import stage_task


def _describe(tokens: Artifact) -> str:
    return f"{tokens.counts['train_tokens']:,} tokens to train on, {tokens.counts['holdout_tokens']:,} held out"


@stage_task("tokenize", _describe)
def tokenize(documents: Artifact, tokenizer: Artifact, data: Data, prompt: Prompt | None) -> Artifact:
    from lmkiln.corpus import tokenizing

    with fanning_out(data.cluster):
        return tokenizing.tokenize(documents, tokenizer, prompt, data.min_unique_tokens)
