"""From the name of a model and a recipe to a score. It needs no Prefect, and shares a run's cache."""

import logging
from dataclasses import replace
from typing import Any

from lmkiln.corpus.framing import FRAMING_FILE, fit_framing
from lmkiln.corpus.held_out import HeldOut, holdout_sample, sample_rows
from lmkiln.errors import KilnError
from lmkiln.evaluation.contender import Contender
from lmkiln.evaluation.scores import summarize_scores
from lmkiln.models.files import fetch_model
from lmkiln.recipe.schema import Recipe
from lmkiln.sources.repos import Repo
from lmkiln.tasks.evaluate import corpus_with, trained_on
from lmkiln.tasks.named_model import resolve_model, tokenizer_folder
from lmkiln.tasks.outside_flows import corpus_of

log = logging.getLogger(__name__)


def evaluate_model(model: str, spec: Recipe) -> dict[str, Any]:
    repo, (inputs, documents, tokenizer) = resolve_model(model), corpus_of(spec, with_tokenizer=False, to_score=True)
    corpus = corpus_with(HeldOut(documents, spec.prompt, spec.data.min_unique_tokens, tokenizer), inputs, spec)
    contender, seen = _contender(repo, corpus.held_out, spec), trained_on(repo, corpus)
    if not len(seen.hashes) and FRAMING_FILE in repo.files:
        log.warning("No version in the registry has these weights, so what they were trained on is not left out.")
    rows = sample_rows(holdout_sample(corpus.held_out, seen))
    found, framed = corpus.for_template(rows, contender.framing)
    if not found.any():
        raise KilnError(
            f"{model} needs columns for its template, and this recipe's held-out passages are no rows of a table.\n"
            "Give the recipe a prompt, such as prompt.template='{text}'."
        )
    (scores,) = contender.score([framed], spec.train.device)
    return {"model": model, "name": spec.name, **summarize_scores(scores, corpus.held_out.sizes(rows)[found])}


def _contender(repo: Repo, held_out: HeldOut, spec: Recipe) -> Contender:
    """One of ours keeps its own template and context. Any other is given the recipe's."""
    framing = fit_framing(held_out.documents, spec.prompt)
    if FRAMING_FILE in repo.files:
        ours = Contender.exported(fetch_model(repo))
        return replace(ours, framing=ours.framing.with_thresholds_of(framing))
    return Contender(fetch_model(repo), tokenizer_folder(repo), framing, spec.model.context_length)
