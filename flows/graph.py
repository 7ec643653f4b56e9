"""The graph, written once. The flows run it, and `plan` walks it looking keys up."""

from dataclasses import dataclass

from lmkiln.recipe.schema import Recipe
from lmkiln.store.artifact import Artifact
from lmkiln.tasks.download import Inputs, download
from lmkiln.tasks.preprocess import preprocess
from lmkiln.tasks.tokenize import tokenize
from lmkiln.tasks.train_tokenizer import train_tokenizer


@dataclass(frozen=True)
class Prepared:
    inputs: Inputs
    documents: Artifact
    tokenizer: Artifact
    tokens: Artifact


def prepare_tokens(spec: Recipe) -> Prepared:
    inputs = download(spec.data, spec.tokenizer, spec.model)
    documents = preprocess(inputs, spec.data, spec.prompt)
    tokenizer = train_tokenizer(documents, inputs, spec.tokenizer, spec.prompt)
    tokens = tokenize(documents, tokenizer, spec.prompt)
    return Prepared(inputs, documents, tokenizer, tokens)
