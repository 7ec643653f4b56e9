"""The record of a version's data. One of format 1 has none, and is given one from whatever is left of its run."""

import json
import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from lmkiln.corpus.fingerprints import Fingerprint
from lmkiln.corpus.framing import load_framing
from lmkiln.corpus.held_out import HeldOut, plain_rows
from lmkiln.corpus.rereading import Corpus
from lmkiln.evaluation.data_record import DataRecord
from lmkiln.evaluation.scores import NotComparable
from lmkiln.recipe.prompt import Prompt
from lmkiln.store.opening import open_store
from lmkiln.tokenizer.encoder import load_encoder
from lmkiln.tracking.lineage import add_record, record_of
from lmkiln.tracking.published import reference_of
from lmkiln.tracking.registry import model_folder
from lmkiln.tracking.results import EVALUATION_TAG

if TYPE_CHECKING:
    from lmkiln.tracking.registry import MlflowClient, ModelVersion, Run

log = logging.getLogger(__name__)


def record_for(client: "MlflowClient", version: "ModelVersion", today: Corpus) -> DataRecord:
    if record := record_of(client, version):
        return record
    run = client.get_run(version.run_id)
    is_todays = run.data.tags.get("checksum.data") == today.sources[0].checksum
    held_out = _stored_holdout(run) or (today.held_out if is_todays else None)
    if held_out and (sample := held_out.sample(held_out.fingerprints["train"])):
        then = replace(today, held_out=held_out, sources=today.sources if is_todays else ())
        add_record(client, version, record := DataRecord.of(then, sample, Fingerprint(), None))
        return record
    log.warning("The data of version %s is gone, so all of today's counts as new to it.", version.version)
    return _stand_in(client, version, run, today)


def _stored_holdout(run: "Run") -> HeldOut | None:
    store = open_store()
    if not (key := run.data.tags.get(EVALUATION_TAG)) or not (manifest := store.manifest("evaluate", key)):
        return None
    held_out = manifest["inputs"]["held_out"]
    documents = store.with_checksum("preprocess", held_out["documents"])
    return HeldOut(documents, held_out["prompt"] and Prompt(**held_out["prompt"])) if documents else None


def _stand_in(client: "MlflowClient", version: "ModelVersion", run: "Run", today: Corpus) -> DataRecord:
    """If it has seen some of today's holdout after all, that only favours it. Its run keeps a few held-out passages."""
    folder = model_folder(client, version)
    if load_framing(folder).prompted:
        sample = today.held_out.sample(today.held_out.fingerprints["train"])
    else:
        end = load_encoder(folder).end_token
        sample = plain_rows([text.replace(end, "") for text in reference_of(client, version).texts[1:]])
    if not sample:
        raise NotComparable("nothing is left of its holdout")
    sizes = (json.loads(each.dataset.profile)["bytes"] for each in run.inputs.dataset_inputs)
    growth = sum(source.size for source in today.sources) / (sum(sizes) or float("inf"))
    return DataRecord(Fingerprint(), Fingerprint(), sample, int(today.text_bytes / growth) if growth else 0, {}, None)
