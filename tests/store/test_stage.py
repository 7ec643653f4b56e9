import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from lmkiln.runtime.errors import KilnError
from lmkiln.store.artifact import Composite
from lmkiln.store.folder import Store
from lmkiln.store.opening import open_store
from lmkiln.store.stage import Unhashed, WouldBuild, dry_running, stage


@stage("repeat", version=1)
def repeat(word, times=2, speed=None, *, out):
    (out / "text").write_text(word * times)
    return {"letters": len(word) * times}


@stage("shout", version=1)
def shout(text, *, out):
    (out / "text").write_text((text.path / "text").read_text().upper())
    return {}


@stage("both", version=1)
def both(first, second, *, out):
    return Composite({}, (repeat(first), repeat(second)))


def test_the_same_inputs_hit_however_they_are_passed():
    built, found = repeat("a", speed=Unhashed(1)), repeat(word="a", times=2, speed=Unhashed(9))
    assert (built.cached, found.cached) == (False, True)
    assert (found.path, found.checksum, found.counts) == (built.path, built.checksum, {"letters": 2})


def test_a_new_setting_or_version_misses():
    repeat("a")
    assert not repeat("a", 3).cached
    assert not stage("repeat", version=2)(repeat.function)("a").cached


def test_equal_output_from_other_inputs_spares_the_next_stage():
    shout(repeat("a", 2))
    assert shout(repeat("aa", 1)).cached


def test_a_path_cannot_be_part_of_a_key():
    with pytest.raises(TypeError, match="cannot be part of a key"):
        repeat(Path("a"))


def test_a_plan_builds_nothing_and_names_what_changed():
    with dry_running(), pytest.raises(WouldBuild, match="never built"):
        repeat("a")
    repeat("a")
    with dry_running(), pytest.raises(WouldBuild, match=r"changed: times$"):
        repeat("a", 3)
    assert len(open_store().keys("repeat")) == 1


@pytest.mark.parametrize(
    "spoil",
    [
        lambda artifact: (artifact.path / "text").write_text("ab"),
        lambda artifact: (artifact.path / "text").unlink(),
        lambda artifact: (artifact.path.parent / "manifest.json").write_text('{"format": 1, "fol'),
        lambda artifact: (artifact.path.parent / "manifest.json").write_text('{"format": 1}'),
        lambda artifact: (artifact.path.parent / "manifest.json").write_text("7"),
    ],
)
def test_damage_is_noticed_and_only_that_part_is_rebuilt(spoil):
    spoil(both("a", "b").parts[0])
    whole = both("a", "b")
    assert [whole.cached, *(part.cached for part in whole.parts)] == [False, False, True]
    assert (whole.parts[0].path / "text").read_text() == "aa"


@pytest.mark.parametrize("spoil", [lambda path: path.write_text("ab"), Path.unlink])
def test_damage_after_the_look_up_is_noticed_before_the_use(spoil):
    # As if it had been looked up before a long training.
    spoil((text := replace(repeat("a"), checked=0)).path / "text")
    with pytest.raises(KilnError, match="changed or deleted during this run"):
        shout(text)
    assert (shout(replace(repeat("a"), checked=0)).path / "text").read_text() == "AA"


def test_no_flipped_bit_of_a_manifest_changes_what_is_found():
    built = repeat("a")
    whole = (path := built.path.parent / "manifest.json").read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ (1 << at % 8)]) + whole[at + 1 :])
        assert open_store().find(built.stage, built.key) in (None, replace(built, cached=True))


def test_a_damaged_memo_of_checksums_starts_anew(home):
    repeat("a", 10**6)
    (home / "checksums.sqlite").write_bytes(b"rot" * 1000)
    assert repeat("a", 10**6).cached


def test_a_store_that_cannot_be_written_is_named(monkeypatch):
    monkeypatch.setenv("LMKILN_STORE", __file__)
    with pytest.raises(KilnError, match=r"Cannot write to the store at .*: Not a directory"):
        repeat("a")


def test_a_failed_build_leaves_nothing():
    with pytest.raises(TypeError):
        repeat("a", "b")
    assert not list((open_store().root / "repeat").iterdir())


def test_a_killed_writer_leaves_no_lock_and_no_artifact():
    script = (
        "import os; from lmkiln.store.opening import open_store\n"
        "open_store().find_or_build('s', 'k', {}, lambda out: ((out / 'half').touch(), os._exit(9)))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    store = open_store()
    assert store.find("s", "k") is None
    store.find_or_build("s", "k", {}, lambda out: {})
    assert not list(store.root.rglob("half"))


def test_of_many_who_want_one_key_one_builds():
    start = threading.Barrier(6)
    with ThreadPoolExecutor(6) as pool:
        artifacts = list(pool.map(lambda _: (start.wait(), repeat("a", 10**6))[1], range(6)))
    assert [artifact.cached for artifact in artifacts].count(False) == 1
    assert len({artifact.path for artifact in artifacts}) == 1


def test_a_writer_who_loses_without_a_shared_lock_adopts_the_winners_artifact():
    store = open_store()

    def slow(out):
        Store._build(store, "s", "k", {}, lambda out: {"by": "winner"})
        return {"by": "loser"}

    assert store.find_or_build("s", "k", {}, slow).counts == {"by": "winner"}
    assert len(list((store.root / "s" / "k").iterdir())) == 2


def test_a_manifest_from_a_newer_version_is_not_overwritten():
    path = repeat("a").path.parent / "manifest.json"
    path.write_text(json.dumps({"format": 99}))
    with pytest.raises(KilnError, match="newer lmkiln"):
        repeat("a")
