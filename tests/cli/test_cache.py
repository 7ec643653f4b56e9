import json
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import pytest
from typer.testing import CliRunner

from lmkiln.cli.cache import app
from lmkiln.store import checksums
from lmkiln.store.opening import open_store, using_store
from lmkiln.store.pruning import plan_pruning, prune

# Each artifact is named by one hex digit. A run builds them and exits, as only then is nothing in use.
HISTORY = """
from lmkiln.store.artifact import STANDS_FOR, Composite
from lmkiln.store.opening import open_store

def make(stage, digit, inputs={}, parts=(), counts={}, step=""):
    write = lambda out: ((out / "data").write_text(digit * 200_000), Composite(counts, parts))[1]
    return open_store().find_or_build(stage, digit * 32 + step, inputs, write)

make("source", "1", parts=(make("download", "0"),), counts={STANDS_FOR: "the bytes"})
documents = make("preprocess", "2", {"source": "the bytes"})
tokens = make("tokenize", "4", {"documents": documents.checksum}, (make("tokenize-shard", "3"),))
make("job", "5", {"tokens": tokens.checksum}), make("checkpoint", "5", step="-000000010")
make("job", "6"), make("checkpoint", "6", step="-000000010"), make("train", "6")
make("tokenize", "7")
(open_store().root / "unfinished" / ("8" * 32)).mkdir(parents=True)
(open_store().root / "tokenize" / ("9" * 32) / "killed").mkdir(parents=True)
"""
EVERYTHING = set("0123456789")
RESUMABLE = set("0123458")
TRAINED = {"6"}


@pytest.fixture(autouse=True)
def history(home):
    subprocess.run([sys.executable, "-c", HISTORY], check=True)


def cache(*arguments, exit_code=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == exit_code
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def digits(artifacts):
    return {artifact["key"][0] for artifact in artifacts}


def held():
    return digits(cache("list", "--json")["artifacts"])


@contextmanager
def run_that_uses(stage, digit):
    find = f"open_store().find({stage!r}, {digit * 32!r})"
    script = f"from lmkiln.store.opening import open_store; {find}; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield
        process.kill()


def test_list_gives_every_artifact_and_the_bytes_on_disk(home):
    listing = cache("list", "--json")
    assert digits(listing["artifacts"]) == EVERYTHING
    assert listing["bytes"] == sum(path.stat().st_size for path in (home / "store").rglob("*") if path.is_file())
    assert digits(artifact for artifact in listing["artifacts"] if not artifact["complete"]) == set("89")
    assert "tokenize-shard" in cache("list")


def test_prune_shows_what_it_would_free_and_then_frees_that():
    before, shown = cache("list", "--json")["bytes"], cache("prune", "--json")
    assert "Would free" in cache("prune")
    assert held() == EVERYTHING
    assert cache("prune", "--yes", "--json")["artifacts"] == shown["artifacts"]
    assert before - cache("list", "--json")["bytes"] == shown["bytes"]


def test_prune_spares_what_a_run_could_resume_from_unless_it_is_abandoned():
    assert "Spared as needed to resume" in cache("prune", "--yes")
    assert held() == RESUMABLE | TRAINED
    cache("prune", "--yes", "--abandon")
    assert held() == TRAINED


def test_prune_takes_trained_weights_only_by_name():
    assert "Spared as trained weights: 1 artifact" in cache("prune", "--yes", "--abandon")
    cache("prune", "--yes", "--stage", "train")
    assert held() == set()


def test_prune_spares_what_a_living_run_uses_and_not_what_a_killed_one_did():
    with run_that_uses("tokenize", "4"):
        cache("prune", "--yes", "--abandon")
        assert held() == set("34") | TRAINED
    cache("prune", "--yes", "--abandon")
    assert held() == TRAINED


def test_a_worker_holds_a_store_only_while_it_works_on_it():
    with using_store(open_store().location):
        open_store().find("tokenize", "7" * 32)
        assert "7" not in digits(cache("prune", "--json")["artifacts"])
    assert "7" in digits(cache("prune", "--json")["artifacts"])


def test_what_a_run_takes_up_after_the_plan_is_spared():
    plan = plan_pruning(open_store(), time.time())
    with run_that_uses("tokenize", "7"):
        prune(open_store(), plan)
    assert held() == RESUMABLE | TRAINED | {"7"}


def test_prune_by_age_and_by_stage(home):
    os.utime(home / "store" / "tokenize" / ("7" * 32), (0, time.time() - 10 * 86_400))
    assert digits(cache("prune", "--older-than", "9", "--json")["artifacts"]) == {"7"}
    assert digits(cache("prune", "--older-than", "11", "--json")["artifacts"]) == set()
    assert digits(cache("prune", "--stage", "train", "--json")["artifacts"]) == {"6"}


def test_prune_leaves_files_that_are_not_the_stores(home):
    (photo := home / "store" / "photos" / "2020" / "a.jpg").parent.mkdir(parents=True)
    photo.touch()
    cache("prune", "--yes", "--abandon")
    assert photo.exists()


def test_verify_finds_rot_that_left_no_trace_in_the_times_and_runs_then_know(home, monkeypatch):
    monkeypatch.setattr(checksums, "SETTLED_AFTER_SECONDS", -1)
    assert "none damaged" in cache("verify")
    (path := next(home.glob("store/tokenize/7*/*/data"))).write_text("x" * 200_000)
    next(home.glob("store/train/*/*/data")).unlink()
    with closing(sqlite3.connect(home / "checksums.sqlite")) as memo, memo:
        inode, state = checksums._identity(path.stat())
        memo.execute("UPDATE files SET state = ? WHERE inode = ?", (state, inode))
    assert open_store().find("tokenize", "7" * 32)
    damaged = cache("verify", "--json", exit_code=1)["damaged"]
    assert [entry["problems"] for entry in damaged] == [["data has changed"], ["data is missing"]]
    assert open_store().find("tokenize", "7" * 32) is None
