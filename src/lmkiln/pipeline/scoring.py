"""`lmkiln evaluate`: scores any model on a recipe's holdout and tasks."""

import logging
from dataclasses import replace
from typing import Any

from lmkiln.data.holdout import HeldOut, holdout_sample, sample_rows
from lmkiln.data.rereading import Corpus
from lmkiln.data.templates import PROMPT_FORMAT_FILE, fit_prompt_format, load_prompt_format
from lmkiln.evaluation.comparison import summarize_scores
from lmkiln.evaluation.scored_model import ScoredModel
from lmkiln.evaluation.tasks.kinds import task_scores
from lmkiln.models.files import fetch_model, tokenizer_folder
from lmkiln.pipeline.data_records import corpus_with, trained_on
from lmkiln.pipeline.evaluation import numbers
from lmkiln.pipeline.graph import corpora_of
from lmkiln.pipeline.model_names import resolve_model
from lmkiln.pipeline.preparation import preprocess_to_score
from lmkiln.recipe.schema import Recipe
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import Repo

log = logging.getLogger(__name__)


def evaluate_model(model: str, spec: Recipe) -> dict[str, Any]:
    repo = resolve_model(model)
    inputs, documents, tokenizer = corpora_of(spec, with_tokenizer=False, split=preprocess_to_score)
    parts = {}
    for name, part in spec.parts.items():
        held_out = HeldOut(documents[name], spec.prompt, part.data.min_unique_tokens, tokenizer)
        scored = _as_scored(repo, held_out, spec)
        parts[name] = _score(model, repo, scored, corpus_with(held_out, inputs.of(name), part), spec.train.device)
    # Scores are means by the parts' weights, and sizes add up.
    whole = {
        key: sum(each[key] * (spec.shares[name] if isinstance(value, float) else 1) for name, each in parts.items())
        for key, value in parts[name].items()
    }
    if PROMPT_FORMAT_FILE not in repo.files:
        scored = replace(scored, prompt_format=load_prompt_format(scored.tokenizer))
    tasks = task_scores(scored, [repo, scored.context_length], inputs.tasks, spec.train.device)
    sources = {name: each for name, each in parts.items() if name}
    return {"model": model, "name": spec.name, **whole, "sources": sources, "tasks": numbers(tasks)}


def _score(model: str, repo: Repo, scored: ScoredModel, corpus: Corpus, device: str) -> dict[str, Any]:
    if not len((seen := trained_on(repo, corpus)).hashes) and PROMPT_FORMAT_FILE in repo.files:
        log.warning("No version in the registry has these weights, so what they were trained on is not left out.")
    rows = sample_rows(holdout_sample(corpus.held_out, seen))
    found, framed = corpus.for_template(rows, scored.prompt_format)
    if not found.any():
        raise KilnError(
            f"{model} needs columns for its template, and this recipe's held-out passages are no rows of a table.\n"
            "Give the recipe a prompt, such as prompt.template='{text}'."
        )
    (scores,) = scored.score([framed], device)
    return summarize_scores(scores, corpus.held_out.sizes(rows)[found])


def _as_scored(repo: Repo, held_out: HeldOut, spec: Recipe) -> ScoredModel:
    """One of ours keeps its own template and context. Any other is given the recipe's."""
    prompt_format = fit_prompt_format(held_out.documents, spec.prompt)
    if PROMPT_FORMAT_FILE in repo.files:
        ours = ScoredModel.exported(fetch_model(repo))
        return replace(ours, prompt_format=ours.prompt_format.with_thresholds_of(prompt_format))
    return ScoredModel(fetch_model(repo), tokenizer_folder(repo), prompt_format, spec.model.context_length)
