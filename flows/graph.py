"""The graph, written once. The flows run it, and `plan` walks it looking keys up."""

from dataclasses import dataclass

from lmkiln.recipe.schema import Recipe
from lmkiln.store.artifact import Artifact
from lmkiln.tasks.data_report import report_data
from lmkiln.tasks.download import Inputs, download
from lmkiln.tasks.evaluate import Evaluated, evaluate
from lmkiln.tasks.preprocess import preprocess
from lmkiln.tasks.register import Registered, register
from lmkiln.tasks.tokenize import tokenize
from lmkiln.tasks.train import train
from lmkiln.tasks.train_tokenizer import train_tokenizer


@dataclass(frozen=True)
class Prepared:
    inputs: Inputs
    documents: Artifact
    tokenizer: Artifact
    tokens: Artifact
    report: str


@dataclass(frozen=True)
class Trained:
    weights: Artifact
    evaluated: Evaluated
    registered: Registered


def prepare_tokens(spec: Recipe) -> Prepared:
    inputs = download(spec.data, spec.tokenizer, spec.model)
    documents = preprocess(inputs, spec.data, spec.prompt)
    tokenizer = train_tokenizer(documents, inputs, spec.tokenizer, spec.prompt)
    tokens = tokenize(documents, tokenizer, spec.data, spec.prompt)
    return Prepared(inputs, documents, tokenizer, tokens, report_data(inputs, documents, tokenizer, tokens))


def train_model(spec: Recipe, data: Prepared) -> Trained:
    weights = train(data.tokens, data.tokenizer, data.inputs, spec, data.report)
    evaluated = evaluate(weights, data.documents, data.tokenizer, data.tokens, spec.sampling, spec.train.device)
    return Trained(weights, evaluated, register(evaluated, weights, data.tokens, spec.name))
