"""Enters a candidate in the registry with its pedigree, and holds it against a champion."""

from functools import partial
from typing import TYPE_CHECKING

from lmkiln.corpus.cleaning import resolve_cleaning
from lmkiln.corpus.common_text import CommonText
from lmkiln.corpus.framing import FRAMING_FILE, load_framing
from lmkiln.corpus.holdout_rules import HoldoutRule, inherited_rules
from lmkiln.evaluation.contender import Contender
from lmkiln.evaluation.duel import duel
from lmkiln.evaluation.scores import Comparison, NotComparable
from lmkiln.models.files import fetch_model
from lmkiln.recipe.schema import Recipe
from lmkiln.sources.repos import Repo
from lmkiln.store.artifact import Artifact
from lmkiln.tasks.cluster import fanning_out
from lmkiln.tasks.download import Inputs
from lmkiln.tasks.evaluate import Evaluated
from lmkiln.tasks.requests import model_request, tokenizer_request
from lmkiln.tracking.pedigree import WEIGHTS_TAG, Pedigree, ancestors_rules, pedigree_of, weights_checksum
from lmkiln.tracking.registry import add_version, model_folder

if TYPE_CHECKING:
    from lmkiln.tracking.registry import MlflowClient, ModelVersion, Run


def enter(
    client: "MlflowClient",
    run: "Run",
    result: Evaluated,
    weights: Artifact,
    tokenizer: Artifact,
    start: Repo | None,
    spec: Recipe,
    inputs: Inputs,
) -> "ModelVersion":
    """`start` is the model whose weights it began with."""
    documents = result.held_out.documents
    rule = HoldoutRule.of(documents, spec.data, spec.prompt).with_hashes(documents, resolve_cleaning(spec.data))
    ancestors = ancestors_rules(client, spec.name, fetch_model(start)) if start and FRAMING_FILE in start.files else []
    pedigree = Pedigree(
        rules=inherited_rules(rule, ancestors),
        conditions=load_framing(result.model.path).conditions,
        plan=weights.counts["plan"],
        tokenizer_checksum=tokenizer.checksum,
        tokenizer_counts=tokenizer.counts,
        tokenizer_request=tokenizer_request(spec, inputs),
        model_request=model_request(spec, inputs),
    )
    tags = {WEIGHTS_TAG: weights_checksum(result.model.path)}
    tags["holdout_bits_per_byte"] = repr(result.evaluation.counts["holdout_bits_per_byte"])
    return add_version(client, spec.name, run, result.model, tags, partial(pedigree.save, tokenizer))


def hold_against(
    client: "MlflowClient",
    candidate: "ModelVersion",
    result: Evaluated,
    spec: Recipe,
    inputs: Inputs,
    champion: "ModelVersion",
) -> Comparison:
    ours, theirs = pedigree_of(client, candidate), pedigree_of(client, champion)
    if not (ours and theirs):
        raise NotComparable("lmkiln did not register it, and so cannot know what it was trained on")
    text = CommonText(result.held_out, inputs.holdout or inputs.data, spec.data)
    contenders = Contender.exported(result.model.path), Contender.exported(model_folder(client, champion))
    with fanning_out(spec.data.cluster):
        return duel(*contenders, result.evaluation, text, [*theirs.rules, *ours.rules], spec.train.device)
