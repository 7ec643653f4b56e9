import hashlib
import pickle
from itertools import pairwise
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from lmkiln.data import shards
from lmkiln.data.shards import plan_shards
from lmkiln.recipe.data import Origin, Reading
from lmkiln.sources.resolving import resolve_source
from lmkiln.sources.source import Source, SourceFile


def file(content, size=300_000, folder="a"):
    name = f"{folder}/{content}.txt"
    return SourceFile(Path(name), name, hashlib.sha256(str(content).encode()).hexdigest(), size, 0)


def plan(files):
    return plan_shards(Source(files), Reading())


@settings(max_examples=500)
@given(st.integers(0, 100), st.integers())
def test_adding_a_file_to_a_hundred_redoes_the_files_of_one_shard(position, seed):
    files = [file((seed, number)) for number in range(100)]
    grown = [*files[:position], file((seed, "new")), *files[position:]]
    before, after = plan(files), plan(grown)
    assert [member for shard in after for member in shard.files] == grown
    redone = {shard.checksum for shard in before} - {shard.checksum for shard in after}
    assert len(redone) <= 1


def test_many_tiny_files_make_few_shards_even_if_they_are_all_alike():
    for files in ([file(number, 100) for number in range(20_000)], [file("same", 100) for _ in range(20_000)]):
        counts = [len(shard.files) for shard in plan(files)]
        assert len(counts) < 500
        assert max(counts) <= 1024


def test_a_shard_is_known_by_its_bytes_alone_and_pickles():
    (here,), (there,) = plan([file(1)]), plan([file(1, folder="b")])
    assert pickle.loads(pickle.dumps(here)).checksum == there.checksum != plan([file(2)])[0].checksum


def test_ranges_cover_a_large_file_and_end_where_the_caller_would_cut(tmp_path, monkeypatch):
    for name, value in {"BUCKET_BYTES": 100, "RANGE_BYTES": 1000, "BORDER_SEARCH_BYTES": 200}.items():
        monkeypatch.setattr(shards, name, value)
    (path := tmp_path / "a.txt").write_bytes(data := b"".join(b"line %d\n" % number for number in range(1000)))
    ranges = plan_shards(resolve_source(Origin(source=str(path))), Reading(), lambda line: line.endswith(b"7\n"))
    assert len({shard.checksum for shard in ranges}) == len(ranges) == 9
    assert sum(shard.size for shard in ranges) == len(data)
    for earlier, later in pairwise(ranges):
        assert earlier.span.stop == later.span.start
        assert data[: later.span.start].endswith(b"7\n")
