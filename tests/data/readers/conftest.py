import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from lmkiln.data.readers import decoding
from lmkiln.data.readers.reading import ReadReport, describe_reading, read_shard
from lmkiln.data.shards import plan_shards
from lmkiln.recipe.data import Origin, Reading
from lmkiln.sources.resolving import resolve_source


@dataclass
class Result:
    texts: list = field(default_factory=list)
    places: list = field(default_factory=list)
    columns: dict = field(default_factory=dict)
    counts: dict = field(default_factory=dict)
    shards: int = 0

    @property
    def report(self):
        return "\n".join(describe_reading(self.counts))

    def count(self, section):
        return sum(tally["count"] for tally in self.counts.get(section, {}).values())


def has_long_line(text):
    return max(map(len, text.encode().split(b"\n"))) > decoding.BATCH_BYTES // 2


@pytest.fixture
def read(tmp_path):
    """Reads a path, or writes a file of this name and content and reads that. Pieces are joined into documents."""

    def read(name, content=None, columns=(), numeric=(), format=None, **settings):
        if not isinstance(path := name, Path):
            (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        reading, report, is_open = Reading(**settings), ReadReport(), False
        shards = plan_shards(resolve_source(Origin(source=str(path), format=format)), reading)
        result = Result(counts=report.counts(), shards=len(shards))
        for rows in (rows for shard in shards for rows in read_shard(shard, reading, columns, numeric, report)):
            assert rows.continued == is_open
            texts, is_open = rows.text.to_pylist(), rows.continues
            if rows.continued:
                assert texts[0]
                assert result.texts[-1].endswith("\n") or has_long_line(result.texts[-1] + texts[0])
                result.texts[-1] += texts[0]
            result.texts += texts[rows.continued :]
            result.places += map(rows.place, range(rows.continued, len(texts)))
            for column, cells in rows.columns.items():
                result.columns.setdefault(column, []).extend(cells.to_pylist())
        assert not is_open
        return result

    return read


@pytest.fixture
def shrink(monkeypatch):
    """Sets size limits in every module that uses them, so that small files meet every border."""

    def shrink(**limits):
        for name, module in list(sys.modules.items()):
            if name.startswith(("lmkiln.data.readers", "lmkiln.data.shards", "lmkiln.sources")):
                for limit in limits.keys() & vars(module).keys():
                    monkeypatch.setattr(module, limit, limits[limit])

    return shrink
