"""The graph, written once. The flows run it, and `plan` walks it looking keys up."""

from dataclasses import dataclass

from lmkiln.publishing.release import Published
from lmkiln.recipe.schema import Recipe
from lmkiln.store.artifact import Artifact
from lmkiln.tasks.data_report import report_data
from lmkiln.tasks.download import Inputs, download
from lmkiln.tasks.evaluate import Evaluated, evaluate
from lmkiln.tasks.preface import Inheritance
from lmkiln.tasks.preprocess import preprocess
from lmkiln.tasks.publish import publish
from lmkiln.tasks.register import Registered, register
from lmkiln.tasks.review import record_results, tracked_run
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
    inherited: Inheritance


@dataclass(frozen=True)
class Candidate:
    weights: Artifact
    evaluated: Evaluated


@dataclass(frozen=True)
class Trained(Candidate):
    registered: Registered
    published: Published | None


def prepare_tokens(spec: Recipe, to_score: bool = True) -> Prepared:
    return tokens_from(download(spec.data, spec.tokenizer, spec.model), spec, Inheritance(), to_score)


def tokens_from(inputs: Inputs, spec: Recipe, inherited: Inheritance, to_score: bool = True) -> Prepared:
    documents = preprocess(inputs, spec.data, spec.prompt, to_score)
    tokenizer = train_tokenizer(documents, inputs, spec.tokenizer, spec.prompt, inherited.tokenizer)
    tokens = tokenize(documents, tokenizer, spec.data, inherited.pinned(spec.prompt))
    report = report_data(inputs, documents, tokenizer, tokens)
    return Prepared(inputs, documents, tokenizer, tokens, report, inherited.if_comparable(documents, inputs, spec))


def train_candidate(spec: Recipe, data: Prepared) -> Candidate:
    asked, (spec, inputs) = spec, data.inherited.starting(spec, data.inputs)
    with tracked_run():
        weights = train(data.tokens, data.tokenizer, inputs, spec, data.report)
        evaluated = evaluate(weights, data.documents, data.tokenizer, data.tokens, data.inputs, inputs.model, asked)
        record_results(spec.name, weights, evaluated)
    return Candidate(weights, evaluated)


def deliver(spec: Recipe, data: Prepared, candidate: Candidate) -> Trained:
    registered = register(candidate.evaluated, candidate.weights, data.tokenizer, spec, data.inputs)
    published = publish(spec.name, spec.publish, registered) if registered.champion else None
    return Trained(candidate.weights, candidate.evaluated, registered, published)


def train_model(spec: Recipe, data: Prepared) -> Trained:
    return deliver(spec, data, train_candidate(spec, data))
