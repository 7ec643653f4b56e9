import hashlib
import random

import pytest

from lmkiln.store import checksums
from lmkiln.store.checksums import file_checksums


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / str(size) for size in (0, 300_000, 5, 1_000_000, 70)]
    for path in paths:
        path.write_bytes(random.Random(0).randbytes(int(path.name)))
    return paths


@pytest.fixture
def reads(monkeypatch):
    seen, read = [], checksums.read_checksum
    monkeypatch.setattr(checksums, "read_checksum", lambda path: (seen.append(path), read(path))[1])
    return seen


def test_checksums_are_sha256_in_order(files):
    assert file_checksums(files) == [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]


def test_a_settled_file_is_read_once(files, reads, monkeypatch):
    monkeypatch.setattr(checksums, "SETTLED_AFTER_SECONDS", -1)
    assert file_checksums(files) == file_checksums(files)
    assert sorted(reads) == sorted(files)


def test_a_file_so_new_that_it_could_change_within_a_tick_is_read_again(files, reads, monkeypatch):
    monkeypatch.setattr(checksums, "SETTLED_AFTER_SECONDS", 3600)
    file_checksums(files), file_checksums(files)
    assert len(reads) == 2 * len(files)
