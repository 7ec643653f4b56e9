import tracemalloc

import numpy as np
import pytest

from lmkiln.data import dedup


def plainly(signatures, trains):
    """The rule, with a dict."""
    firsts, is_duplicate = {}, [False] * len(trains)
    for document in sorted(range(len(trains)), key=lambda document: not trains[document]):
        for band in range(0, signatures.shape[1], 8):
            first = firsts.setdefault((band, *signatures[document, band : band + 8]), document)
            is_duplicate[document] |= first != document and np.mean(signatures[first] == signatures[document]) >= 0.8
    return is_duplicate


@pytest.mark.parametrize("width", [1, 128])
@pytest.mark.parametrize("sorted_at_once", [64, 1000, 10**6])
def test_the_result_is_the_same_however_little_is_sorted_at_once(tmp_path, monkeypatch, width, sorted_at_once):
    monkeypatch.setattr(dedup, "SORTED_AT_ONCE", sorted_at_once)
    rng = np.random.default_rng(width)
    # Half of all are copies of one text, which so overfills its piles.
    texts = rng.integers(0, 60, 400) * (rng.random(400) < 0.5)
    signatures = rng.integers(2**32, size=(60, width), dtype=np.uint32)[texts]
    signatures += rng.random(signatures.shape) < rng.uniform(0, 0.25, (400, 1))
    trains = rng.random(400) < 0.7
    expected = plainly(signatures, trains)
    assert 50 < sum(expected) < 380
    assert dedup.find_duplicates(signatures, trains, tmp_path).tolist() == expected
    assert not list(tmp_path.iterdir())


def test_memory_grows_by_a_byte_for_each_document(tmp_path, monkeypatch):
    monkeypatch.setattr(dedup, "SORTED_AT_ONCE", 1 << 14)
    count = 1 << 20
    signatures, trains = np.arange(count, dtype=np.uint64)[:, None] // 2, np.ones(count, bool)
    tracemalloc.start()
    is_duplicate = dedup.find_duplicates(signatures, trains, tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert is_duplicate.tolist() == [False, True] * (count // 2)
    assert peak < 4 * count
