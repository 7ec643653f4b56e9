"""What a version keeps of its data, so that it can be defended when the source has changed. It is never published."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from lmkiln.data.arrays import as_numpy
from lmkiln.data.fingerprints import Fingerprint
from lmkiln.data.holdout import SAMPLE_FILE, read_rows, write_rows
from lmkiln.data.rereading import Corpus
from lmkiln.runtime.errors import KilnError
from lmkiln.store.artifact import Counts
from lmkiln.store.checksums import value_checksum
from lmkiln.store.stage import stage

RECORD_FORMAT = 1
RECORD_FILE = "record.json"


@dataclass(frozen=True)
class DataRecord:
    trained: Fingerprint
    """With what its ancestors trained on."""
    held_out: Fingerprint
    sample: pa.RecordBatch
    """Of its holdout."""
    text_bytes: int
    files: dict[str, str]
    """Each one's name and checksum."""
    recipe: str | None
    """A checksum of the settings that shape the model, where they are known."""

    @classmethod
    def of(cls, corpus: Corpus, sample: pa.RecordBatch, ancestors: Fingerprint, recipe: str | None) -> Self:
        sides = corpus.held_out.fingerprints
        return cls(sides["train"] | ancestors, sides["holdout"], sample, corpus.text_bytes, corpus.files, recipe)

    @classmethod
    def read(cls, folder: Path) -> Self:
        facts = json.loads((folder / RECORD_FILE).read_bytes())
        if facts.pop("format") > RECORD_FORMAT:
            raise KilnError(f"{folder} was written by a newer lmkiln. Upgrade to read it.")
        fingerprints = (Fingerprint.read(folder / f"{split_name}.npz") for split_name in ("train", "holdout"))
        return cls(next(fingerprints), next(fingerprints), read_rows(folder / SAMPLE_FILE), **facts)

    @property
    def checksum(self) -> str:
        facts = [self.trained.checksum, self.held_out.checksum, self.text_bytes, self.files, self.recipe]
        return value_checksum([*facts, self.sample.to_pydict()])


class BaseRun(BaseModel):
    """A training that started from the base."""

    plan: dict[str, Any]
    text_bytes: int
    step_tokens: float
    passes: dict[str, float]
    """How often it saw each part."""


# By the part's name, which is that of its folder. The one part of a single source has no name.
Records = dict[str, DataRecord]


@stage("data-record", RECORD_FORMAT)
def stored_records(records: Records, *, out: Path) -> Counts:
    for name, record in records.items():
        (folder := out / name).mkdir(exist_ok=True)
        record.trained.save(folder / "train.npz")
        record.held_out.save(folder / "holdout.npz")
        write_rows(record.sample, folder / SAMPLE_FILE)
        facts = {"text_bytes": record.text_bytes, "files": record.files, "recipe": record.recipe}
        (folder / RECORD_FILE).write_text(json.dumps({"format": RECORD_FORMAT, **facts}))
    return {}


def read_records(folder: Path) -> Records:
    return {_part_of(path, folder): DataRecord.read(path.parent) for path in sorted(folder.rglob(RECORD_FILE))}


def read_baselines(folder: Path) -> "list[Baseline]":
    return [Baseline.read(path, _part_of(path, folder)) for path in sorted(folder.rglob("*.arrow"))]


def _part_of(path: Path, folder: Path) -> str:
    return path.parent.relative_to(folder).name


@dataclass(frozen=True)
class Baseline:
    """An earlier champion's held-out rows, and its bits on each."""

    version: int
    rows: pa.RecordBatch
    bits: np.ndarray
    part: str = ""

    @classmethod
    def read(cls, path: Path, part: str) -> Self:
        rows = read_rows(path)
        return cls(int(path.stem), rows.drop_columns(["bits"]), as_numpy(rows["bits"]), part)

    def only(self, chosen: np.ndarray) -> Self:
        return type(self)(self.version, self.rows.filter(chosen), self.bits[chosen], self.part)

    @property
    def checksum(self) -> str:
        return value_checksum([self.version, self.rows.to_pydict(), self.bits.tolist(), self.part])


@stage("baselines", RECORD_FORMAT)
def stored_baselines(baselines: list[Baseline], *, out: Path) -> Counts:
    for each in baselines:
        (out / each.part).mkdir(exist_ok=True)
        write_rows(each.rows.append_column("bits", pa.array(each.bits)), out / each.part / f"{each.version}.arrow")
    return {}
