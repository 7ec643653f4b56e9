"""The train-tokenizer stage: imports the recipe's tokenizer, trains one on the training side, or takes a given one."""

from functools import partial

from lmkiln.corpus.sampling import sample_texts
from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.tokenizer import Tokenizer
from lmkiln.store.artifact import Artifact
from lmkiln.store.keys import Unhashed
from lmkiln.tasks.download import Inputs
from lmkiln.tasks.stage_task import stage_task
from lmkiln.tokenizer.report import summarize_tokenizer
from lmkiln.tokenizer.stages import imported_tokenizer, trained_tokenizer


@stage_task("train-tokenizer", lambda tokenizer: summarize_tokenizer(tokenizer.counts))
def train_tokenizer(
    documents: Artifact, inputs: Inputs, settings: Tokenizer, prompt: Prompt | None, given: Artifact | None = None
) -> Artifact:
    if given:
        return given
    if inputs.tokenizer:
        return imported_tokenizer(
            inputs.tokenizer, settings.all_special_tokens, settings.pattern, settings.chat_template
        )
    sampler = partial(sample_texts, documents, seed=settings.seed, prompt=prompt)
    return trained_tokenizer(
        {"text": documents, "prompt": prompt}, documents.counts["train_bytes"], settings, Unhashed(sampler)
    )
