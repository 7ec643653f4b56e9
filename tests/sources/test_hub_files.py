import signal
import subprocess
import sys
import threading

import pytest
from huggingface_hub import constants

from lmkiln.runtime.errors import KilnError
from lmkiln.sources.source import SourceUnavailable
from lmkiln.store.stage import WouldBuild, dry_running

GLOB = "hf://me/repo/**/data.pt"


@pytest.mark.parametrize("path", ["data.pt", "deep/down/data.pt"])
def test_a_glob_finds_its_one_file_and_records_the_commit(resolve, contents, hub, path):
    commit = hub.add_commit("me/repo", {path: "scores", "model.bin": "large"})
    first, second = resolve(GLOB), resolve(GLOB)
    assert contents(first) == {path: b"scores"}
    assert commit in first.notes[0]
    assert (first.cached, second.cached, hub.downloads()) == (False, True, [path])


@pytest.mark.parametrize("files", [["other.pt", "model.bin"], ["a/data.pt", "b/data.pt", "model.bin"]])
def test_no_match_or_several_list_what_the_repo_holds(resolve, hub, files):
    hub.add_commit("me/repo", dict.fromkeys(files, "x"))
    with pytest.raises(SourceUnavailable) as error:
        resolve(GLOB)
    assert all(name in str(error.value) for name in files)
    assert not hub.downloads()


def test_a_wildcard_in_the_name_takes_all_and_a_new_commit_costs_only_what_changed(resolve, contents, hub):
    hub.add_commit("me/set", {"a.txt": "a", "b.txt": "b"}, kind="dataset")
    resolve("hf://datasets/me/set/*.txt")
    hub.add_commit("me/set", {"a.txt": "a", "b.txt": "B"}, kind="dataset")
    with dry_running(), pytest.raises(WouldBuild):
        resolve("hf://datasets/me/set/*.txt")
    assert contents(resolve("hf://datasets/me/set/*.txt")) == {"a.txt": b"a", "b.txt": b"B"}
    assert sorted(hub.downloads()) == ["a.txt", "b.txt", "b.txt"]


def test_a_revision_in_the_url_or_the_recipe(resolve, contents, hub):
    hub.add_commit("me/repo", {"a.txt": "new"})
    hub.add_commit("me/repo", {"a.txt": "old"}, ref="refs/pr/1")
    assert contents(resolve("hf://me/repo@refs/pr/1/a.txt")) == {"a.txt": b"old"}
    assert contents(resolve("hf://me/repo/a.txt", revision="refs/pr/1")) == {"a.txt": b"old"}


@pytest.mark.parametrize(("status", "tries"), [(401, 1), (403, 1), (429, 7), (503, 7)])
def test_only_a_busy_hub_is_asked_again_and_data_never_falls_back(resolve, hub, status, tries):
    hub.add_commit("me/repo", {"data.pt": "x"})
    resolve(GLOB)
    hub.status, hub.requests = status, []
    with pytest.raises(SourceUnavailable, match="me/repo"):
        resolve(GLOB)
    assert len(hub.requests) == tries


def test_an_unreachable_hub_gives_the_cause(resolve, hub, dead_url, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", dead_url)
    with pytest.raises(SourceUnavailable, match=r"Cannot reach the Hub .* Connection refused"):
        resolve(GLOB)


def test_a_url_without_a_repo_shows_the_form(resolve):
    with pytest.raises(KilnError, match="OWNER/NAME"):
        resolve("hf://gpt2")


XET_SCRIPT = """
import signal
from lmkiln.runtime.progress import showing_progress
from lmkiln.sources.repos import resolve_repo

signal.signal(signal.SIGINT, signal.default_int_handler)
counts = []
try:
    with showing_progress(lambda work: counts.append(work.done)):
        folder = resolve_repo("me/model").fetch(["model.bin"])
    print((folder / "model.bin").read_bytes() == b"weights!" * 8000, counts[-1])
except KeyboardInterrupt:
    print("stopped")
"""


@pytest.fixture
def start_xet_download(hub, monkeypatch):
    """In a process of its own, since hf_xet reads its settings once."""
    hub.add_commit("me/model", {"model.bin": b"weights!" * 8000})
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")
    hub.serves_xet = True
    return lambda: subprocess.Popen([sys.executable, "-c", XET_SCRIPT], stdout=subprocess.PIPE, text=True)


def test_a_xet_download_counts_each_byte_once(hub, start_xet_download):
    assert start_xet_download().communicate()[0] == "True 64000\n"
    assert not hub.downloads()


def test_ctrl_c_ends_a_xet_download_that_stalls(hub, start_xet_download, monkeypatch):
    answer, stalls, over = hub.answer, threading.Event(), threading.Event()

    def stalling(url, *rest):
        if "/xorbs/" in url.path:
            stalls.set()
            over.wait()
        return answer(url, *rest)

    monkeypatch.setattr(hub, "answer", stalling)
    with start_xet_download() as process:
        try:
            assert stalls.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=20)[0] == "stopped\n"
        finally:
            over.set()
