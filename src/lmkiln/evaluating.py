"""From the name of a model and a recipe to a score. It needs no Prefect, and shares a run's cache."""

import logging
from dataclasses import replace
from typing import Any

from lmkiln.corpus.common_text import CommonText
from lmkiln.corpus.framing import FRAMING_FILE, fit_framing
from lmkiln.corpus.held_out import HeldOut
from lmkiln.errors import KilnError
from lmkiln.evaluation.contender import Contender
from lmkiln.models.files import fetch_model
from lmkiln.recipe.schema import Recipe
from lmkiln.sources.repos import Repo
from lmkiln.tasks.named_model import resolve_model, tokenizer_folder
from lmkiln.tasks.outside_flows import corpus_of

log = logging.getLogger(__name__)


def evaluate_model(model: str, spec: Recipe) -> dict[str, Any]:
    repo, text = resolve_model(model), _held_out_text(spec)
    contender = _contender(repo, text.held_out, spec)
    rows, framed_rows = text.for_template(text.held_out.scored_rows(), contender.framing)
    if not len(rows):
        raise KilnError(
            f"{model} needs columns for its template, and this recipe's held-out passages are no rows of a table.\n"
            "Give the recipe a prompt, such as prompt.template='{text}'."
        )
    scores = contender.score(framed_rows, text.held_out.sizes(rows), spec.train.device)
    return {"model": model, "name": spec.name, **scores.summary()}


def _held_out_text(spec: Recipe) -> CommonText:
    inputs, documents, tokenizer = corpus_of(spec, with_tokenizer=False, to_score=True)
    held_out = HeldOut(documents, spec.prompt, spec.data.min_unique_tokens, tokenizer)
    return CommonText(held_out, inputs.holdout or inputs.data, spec.data)


def _contender(repo: Repo, held_out: HeldOut, spec: Recipe) -> Contender:
    """One of ours keeps its own template and context. Any other is given the recipe's."""
    folder, tokenizer = fetch_model(repo), tokenizer_folder(repo)
    framing = fit_framing(held_out.documents, spec.prompt)
    if FRAMING_FILE not in repo.files:
        return Contender(folder, tokenizer, framing, spec.model.context_length)
    contender = Contender.exported(folder)
    if contender.framing.holdout != framing.holdout:
        log.warning("This model had another holdout. If it trained on this data, it has seen some of what is scored.")
    return replace(contender, framing=contender.framing.with_thresholds_of(framing))
