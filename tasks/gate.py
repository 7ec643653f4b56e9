"""Enters a candidate in the registry with the record of its data, and holds it against a champion."""

import math
from typing import TYPE_CHECKING

from lmkiln.corpus.framing import load_framing
from lmkiln.corpus.held_out import sample_rows
from lmkiln.evaluation.contender import Contender
from lmkiln.evaluation.data_record import DataRecord, stored_record
from lmkiln.evaluation.gate import Entrant, Finding, hold_against, hold_against_start
from lmkiln.evaluation.scores import SCORE, NotComparable
from lmkiln.recipe.schema import Recipe
from lmkiln.store.artifact import Artifact
from lmkiln.tasks.cluster import fanning_out
from lmkiln.tasks.download import Inputs
from lmkiln.tasks.evaluate import Evaluated
from lmkiln.tasks.records import record_for
from lmkiln.tasks.requests import gate_request, model_request, recipe_request, tokenizer_request
from lmkiln.tracking.lineage import Lineage, baselines_of, stored_lineage
from lmkiln.tracking.promotion import GATE_TAG
from lmkiln.tracking.registry import DATA, LINEAGE, MODEL, WEIGHTS_TAG, add_version, model_folder

if TYPE_CHECKING:
    from lmkiln.tracking.registry import MlflowClient, ModelVersion, Run


def enter(
    client: "MlflowClient",
    run: "Run",
    result: Evaluated,
    weights: Artifact,
    tokenizer: Artifact,
    spec: Recipe,
    inputs: Inputs,
) -> "ModelVersion":
    lineage = Lineage(
        conditions=load_framing(result.model.path).conditions,
        plan=weights.counts["plan"],
        tokenizer_checksum=tokenizer.checksum,
        tokenizer_counts=tokenizer.counts,
        tokenizer_request=tokenizer_request(spec, inputs),
        model_request=model_request(spec, inputs),
    )
    record = stored_record(_record(result, spec, inputs))
    parts = {MODEL: result.model, LINEAGE: stored_lineage(lineage, tokenizer), DATA: record}
    score = repr(result.evaluation.counts["holdout_bits_per_byte"])
    return add_version(client, spec.name, run, parts, {"holdout_bits_per_byte": score, GATE_TAG: gate_request(spec)})


def contest(
    client: "MlflowClient",
    candidate: "ModelVersion",
    result: Evaluated,
    vocab_size: int,
    spec: Recipe,
    inputs: Inputs,
    champion: "ModelVersion | None",
) -> Finding:
    scores = result.evaluation.counts
    if not champion:
        guessing = (scores["scored_tokens"] * math.log2(vocab_size) + 8 * scores["lost_bytes"]) / scores["scored_bytes"]
        return hold_against_start(scores["holdout_bits_per_byte"], result.base_bits_per_byte, guessing)
    if WEIGHTS_TAG not in champion.tags:
        raise NotComparable("lmkiln did not register it, and so cannot know what it was trained on")
    import numpy as np

    ours = Entrant(int(candidate.version), Contender.exported(result.model.path), _record(result, spec, inputs))
    ours.model.remember(ours.record.sample, np.array(list(map(tuple, scores["scores"])), SCORE))
    with fanning_out(spec.data.cluster):
        model, record = Contender.exported(model_folder(client, champion)), record_for(client, champion, result.corpus)
        theirs = Entrant(int(champion.version), model, record, baselines_of(client, champion))
        return hold_against(ours, theirs, result.corpus, spec.gate.tolerance, spec.train.device)


def _record(result: Evaluated, spec: Recipe, inputs: Inputs) -> DataRecord:
    return DataRecord.of(result.corpus, sample_rows(result.sample), result.ancestors, recipe_request(spec, inputs))
