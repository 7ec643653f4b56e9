import subprocess
import sys

from lmkiln.store.opening import open_store
from lmkiln.store.pruning import Ledger

# Each run is a process of its own, since whatever a living one has used is spared.
RUN = """
import logging, os, sys
from lmkiln.store.pruning import Ledger
from lmkiln.store.stage import stage

@stage("word", version=1)
def word(text, *, out):
    (out / "word").write_text(text)
    return {}

logging.basicConfig(level="INFO", format="%(message)s")
name, ending, *texts = sys.argv[1:]
with (ledger := Ledger(name)).noting():
    list(map(word, texts))
    os._exit(0) if ending == "killed" else ledger.prune()
word("of no retraining")
"""


def run(*arguments):
    subprocess.run([sys.executable, "-c", RUN, *arguments], check=True)
    return sorted(path.read_text() for path in open_store().root.glob("word/*/*/word"))


def test_a_run_frees_what_only_its_models_earlier_runs_used_also_killed_ones():
    run("ours", "ends", "old", "shared", "still")
    run("theirs", "ends", "shared", "theirs")
    assert "lost" in run("ours", "killed", "lost")
    assert run("ours", "ends", "still", "new") == ["new", "of no retraining", "shared", "still", "theirs"]
    assert run("theirs", "ends", "theirs") == ["new", "of no retraining", "still", "theirs"]


def test_a_second_run_of_a_model_says_that_it_waits_and_does():
    with Ledger("ours.v2").noting():
        second = subprocess.Popen(
            [sys.executable, "-c", RUN, "ours.v2", "ends", "x"], stderr=subprocess.PIPE, text=True
        )
        assert second.stderr.readline() == "Waiting for the retraining of ours.v2 that is under way.\n"
        assert run("ours.v3", "ends", "other") == ["of no retraining", "other"]
    second.communicate()
    assert "x" in run("ours.v3", "ends")
