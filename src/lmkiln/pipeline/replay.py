"""`retrain.start: auto`: a night that only adds text goes on from the champion, on that text and a replay of the old.

Going on costs about as much as the new text's share, but wins only a part of what that text has to give. So once the
corpus has grown by a fifth, the nights before have paid for a training from the base, which takes the rest.
"""

import hashlib
import logging
import math
from dataclasses import dataclass

import numpy as np

from lmkiln.data.exclusion import by_age
from lmkiln.data.executor import on_cluster
from lmkiln.data.fingerprints import Fingerprint
from lmkiln.data.holdout import HeldOut
from lmkiln.data.mixing import mixed_tokens
from lmkiln.data.tokens import TokenFiles
from lmkiln.evaluation.data_record import DataRecord
from lmkiln.pipeline.context import step
from lmkiln.pipeline.data_records import corpus_with, trained_on
from lmkiln.pipeline.preparation import Prepared, PreparedPart, tokenize
from lmkiln.pipeline.warm_start import History, WarmStart
from lmkiln.recipe.schema import Recipe
from lmkiln.sources.source import SourceFile

log = logging.getLogger(__name__)
MOST_GROWTH = 0.2
MOST_PASSES = 3
# Old tokens for each new one.
REPLAY = 0.5
# Of the rate of the last training from the base. A model from scratch had a far higher one than a fine-tune.
RATE_SHARE_FROM_SCRATCH, RATE_SHARE = 0.15, 0.5
READ_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Replay:
    why: str
    tokens: TokenFiles | None = None
    """None if this night starts from the base."""
    steps: int = 0

    @property
    def cached(self) -> bool:
        return self.tokens is None or self.tokens.cached

    def planned(self, spec: Recipe, history: History) -> Recipe:
        plan, share = history.base_run.plan, RATE_SHARE if spec.model.pretrained else RATE_SHARE_FROM_SCRATCH
        horizon = {"steps": self.steps, "epochs": None, "minutes": None, "schedule": "linear", "warmup": "10%"}
        kept = {"optimizer": plan["optimizer"], "batch_size": plan["batch_size"], "lr": share * plan["lr"]}
        model = spec.model.model_copy(update={"context_length": plan["context_length"]})
        return spec.model_copy(update={"model": model, "train": spec.train.model_copy(update=horizon | kept)})


@step("replay", lambda replay: replay.why)
def plan_replay(tokens: TokenFiles, data: Prepared, warm: WarmStart, spec: Recipe) -> Replay:
    assert warm.history
    history, base_run = warm.history, warm.history.base_run
    if obstacle := _obstacle(data, history):
        return Replay(f"from the base, since {obstacle}")
    new: dict[str, TokenFiles] = {}
    old: dict[str, TokenFiles] = {}
    for name, part in data.parts.items():
        with on_cluster(part.spec.data.cluster):
            ages = [by_age(part.documents, history.records[name].trained, is_new) for is_new in (True, False)]
        for found, documents in zip((new, old), ages, strict=True):
            if documents.train_bytes:
                found[name] = tokenize.run(documents, data.tokenizer, part.spec.data, warm.pinned(spec.prompt))
    if not new:
        return Replay("from the base, since no text is new")
    amounts = {name: min(MOST_PASSES, base_run.passes[name]) * each.train_tokens for name, each in new.items()}
    total = sum(amounts.values())
    weighted = [(f"{name}:new", new[name], amount) for name, amount in amounts.items() if amount]
    weighted += [(f"{name}:old", each, REPLAY * total * spec.shares[name]) for name, each in old.items()]
    steps = math.ceil(sum(weight for *_, weight in weighted) / base_run.step_tokens)
    why = f"from the champion, on {sum(each.train_tokens for each in new.values()):,} new tokens and a replay"
    return Replay(why, mixed_tokens(weighted, tokens), steps)


def _obstacle(data: Prepared, history: History) -> str:
    if data.tokens.feedback != "none":
        return "preferences are always learned from the base"
    if not all(history.base_run.passes.values()):
        return "the last training left a part out"
    if any(_has_lost_text(part, history.records[name], history.file_sizes[name]) for name, part in data.parts.items()):
        return "text was removed, which the champion has learned"
    growth = sum(part.documents.text_bytes for part in data.parts.values()) / history.base_run.text_bytes - 1
    return f"the text has grown by {growth:.0%} since the last such training" if growth >= MOST_GROWTH else ""


def _has_lost_text(part: PreparedPart, then: DataRecord, sizes: dict[str, int]) -> bool:
    """In doubt it has. Either each file is still there, perhaps with more at its end, or each phrase is."""
    corpus = corpus_with(HeldOut(part.documents, part.spec.prompt), part.inputs, part.spec)
    files, present = {file.name: file for source in corpus.sources for file in source.files}, set(corpus.files.values())
    gone = {name: checksum for name, checksum in then.files.items() if checksum not in present}
    if all(name in files and _start_checksum(files[name], sizes[name]).startswith(gone[name]) for name in gone):
        return False
    today = corpus.held_out.fingerprints["train"] | corpus.held_out.fingerprints["holdout"]
    today |= trained_on(part.inputs.model, corpus) if part.inputs.model else Fingerprint()
    return bool(then.trained.halvings or today.halvings) or not np.isin(then.trained.hashes, today.hashes).all()


def _start_checksum(file: SourceFile, size: int) -> str:
    digest = hashlib.sha256()
    with file.path.open("rb") as stream:
        for done in range(0, size, READ_AT_ONCE):
            digest.update(stream.read(min(READ_AT_ONCE, size - done)))
    return digest.hexdigest()
