"""What a registered version was trained on. One of format 1 has no record, and is given one from its run."""

import json
import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from lmkiln.data.documents import Documents
from lmkiln.data.fingerprints import Fingerprint, union
from lmkiln.data.holdout import HeldOut, plain_rows
from lmkiln.data.rereading import Corpus
from lmkiln.data.templates import PROMPT_FORMAT_FILE, load_prompt_format
from lmkiln.evaluation.comparison import NotComparable
from lmkiln.evaluation.data_record import DataRecord, Records
from lmkiln.models.files import fetch_model
from lmkiln.pipeline.preparation import Inputs
from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.schema import Recipe
from lmkiln.sources.repos import Repo
from lmkiln.store.opening import open_store
from lmkiln.tokenizer.encoder import load_encoder

if TYPE_CHECKING:
    from lmkiln.tracking.registry import MlflowClient, ModelVersion, Run

log = logging.getLogger(__name__)


def corpus_with(held_out: HeldOut, inputs: Inputs, spec: Recipe) -> Corpus:
    return Corpus(held_out, list(filter(None, [inputs.data, inputs.holdout])), spec.data)


def trained_on(model: Repo, today: Corpus) -> Fingerprint:
    """Empty unless it is a registered version. What a third party's model has seen cannot be known."""
    if PROMPT_FORMAT_FILE not in model.files:
        return Fingerprint()
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.lineage import version_with_weights

    with connection() as client:
        version = version_with_weights(client, fetch_model(model))
        return (
            union(each.trained for each in records_for(client, version, today).values()) if version else Fingerprint()
        )


def records_for(client: "MlflowClient", version: "ModelVersion", today: Corpus) -> Records:
    from lmkiln.tracking.lineage import add_records, records_of

    if records := records_of(client, version):
        return records
    run = client.get_run(version.run_id)
    is_todays = run.data.tags.get("checksum.data") == today.sources[0].checksum
    held_out = _stored_holdout(run) or (today.held_out if is_todays else None)
    if held_out and (sample := held_out.sample(held_out.fingerprints["train"])):
        then = replace(today, held_out=held_out, sources=today.sources if is_todays else ())
        add_records(client, version, records := {"": DataRecord.of(then, sample, Fingerprint(), None)})
        return records
    log.warning("The data of version %s is gone, so all of today's counts as new to it.", version.version)
    return {"": _stand_in(client, version, run, today)}


def _stored_holdout(run: "Run") -> HeldOut | None:
    from lmkiln.tracking.runs import EVALUATION_TAG

    store = open_store()
    if not (key := run.data.tags.get(EVALUATION_TAG)) or not (manifest := store.manifest("evaluate", key)):
        return None
    held_out = manifest["inputs"]["held_out"]
    documents = store.with_checksum("preprocess", held_out["documents"])
    return HeldOut(Documents.of(documents), held_out["prompt"] and Prompt(**held_out["prompt"])) if documents else None


def _stand_in(client: "MlflowClient", version: "ModelVersion", run: "Run", today: Corpus) -> DataRecord:
    """If it has seen some of today's holdout after all, that only favours it. Its run keeps a few held-out passages."""
    from lmkiln.tracking.published import reference_of
    from lmkiln.tracking.registry import model_folder

    folder = model_folder(client, version)
    if load_prompt_format(folder).prompted:
        sample = today.held_out.sample(today.held_out.fingerprints["train"])
    else:
        end = load_encoder(folder).end_token
        sample = plain_rows([text.replace(end, "") for text in reference_of(client, version).texts[1:]])
    if not sample:
        raise NotComparable("nothing is left of its holdout")
    sizes = (json.loads(each.dataset.profile)["bytes"] for each in run.inputs.dataset_inputs)
    growth = sum(source.size for source in today.sources) / (sum(sizes) or float("inf"))
    return DataRecord(Fingerprint(), Fingerprint(), sample, int(today.text_bytes / growth) if growth else 0, {}, None)
