"""The first stages as plain calls, for whatever only shows, scores or exports data. They share a run's cache."""

from inspect import unwrap
from typing import NamedTuple

from lmkiln.recipe.model import Model
from lmkiln.recipe.schema import Recipe
from lmkiln.recipe.tokenizer import Tokenizer
from lmkiln.store.artifact import Artifact
from lmkiln.tasks.download import Inputs, download
from lmkiln.tasks.preprocess import preprocess
from lmkiln.tasks.train_tokenizer import train_tokenizer


class Corpus(NamedTuple):
    inputs: Inputs
    documents: Artifact
    tokenizer: Artifact | None


def corpus_of(spec: Recipe, with_tokenizer: bool = True, to_score: bool = False) -> Corpus:
    """Without the tokenizer, local data needs no network. A filter that counts tokens brings it all the same."""
    wanted = with_tokenizer or spec.data.min_unique_tokens
    inputs = unwrap(download)(spec.data, *((spec.tokenizer, spec.model) if wanted else (Tokenizer(), Model())))
    documents = unwrap(preprocess)(inputs, spec.data, spec.prompt, to_score)
    tokenizer = unwrap(train_tokenizer)(documents, inputs, spec.tokenizer, spec.prompt) if wanted else None
    return Corpus(inputs, documents, tokenizer)
