import shutil
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import resolve_repo
from lmkiln.store.stage import WouldBuild, dry_running

FILES = {"config.json": "{}", "model.safetensors": "weights"}


def test_a_hub_repo_is_known_by_its_commit_and_downloads_only_what_is_fetched(hub):
    commit = hub.add_commit("me/model", FILES)
    repo = resolve_repo("me/model")
    assert (repo.commit, repo.checksum, repo.files) == (commit, commit, list(FILES))
    with dry_running(), pytest.raises(WouldBuild):
        repo.fetch(["config.json"])
    assert not hub.downloads()
    assert (repo.fetch(["config.json"]) / "config.json").read_text() == "{}"
    assert hub.downloads() == ["config.json"]


def test_a_cached_repo_works_offline_under_the_same_checksum(hub, dead_url, monkeypatch):
    commit = hub.add_commit("me/model", FILES)
    resolve_repo("me/model").fetch(FILES)
    monkeypatch.setattr(constants, "ENDPOINT", dead_url)
    repo = resolve_repo("me/model")
    assert repo.checksum == commit
    assert (repo.fetch(FILES) / "model.safetensors").read_text() == "weights"
    with pytest.raises(KilnError, match="Cannot reach the Hub"):
        resolve_repo("me/other")


def test_offline_a_part_of_a_repo_is_never_taken_for_the_whole(hub, monkeypatch):
    commits = {repo: hub.add_commit(repo, FILES) for repo in ("me/ours", "me/listed", "me/unlisted")}
    resolve_repo("me/ours").fetch(["config.json"])
    snapshot_download("me/listed", allow_patterns="config.json")
    held = Path(hf_hub_download("me/unlisted", "config.json")).parent
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    for name in ("me/ours", "me/listed"):
        repo = resolve_repo(name)
        assert (repo.files, repo.checksum) == (list(FILES), commits[name])
        assert (repo.fetch(["config.json"]) / "config.json").read_text() == "{}"
        with pytest.raises(KilnError, match="Cannot reach the Hub"):
            repo.fetch(FILES)
    with pytest.raises(KilnError, match=f"may not be all. If they are, name {held}"):
        resolve_repo("me/unlisted")


@pytest.mark.parametrize(
    ("headers", "pause"),
    [({"Retry-After": "90"}, 90), ({"RateLimit": '"api";r=0;t=280'}, 281), ({"Retry-After": "9000"}, None)],
)
def test_a_throttling_hub_is_given_the_time_that_it_asks_for_within_reason(hub, monkeypatch, headers, pause):
    commit, pauses = hub.add_commit("me/model", FILES), []
    monkeypatch.setattr("lmkiln.sources.hub.time", SimpleNamespace(sleep=pauses.append))
    hub.throttled = {"/api/": headers}
    with nullcontext() if pause else pytest.raises(KilnError, match="answered 429"):
        assert resolve_repo("me/model").commit == commit
    assert pauses == ([pause] if pause else [])


def test_a_tree_that_never_arrives_is_given_up(hub, monkeypatch):
    hub.add_commit("me/large", dict.fromkeys(map(str, range(1000)), "x"))
    answer, over = hub.answer, threading.Event()
    monkeypatch.setattr(
        hub, "answer", lambda url, *rest: ("/tree/" in url.path and over.wait(5), answer(url, *rest))[1]
    )
    monkeypatch.setattr("lmkiln.sources.hub.SILENCE_SECONDS", 0.05)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    with pytest.raises(KilnError, match="timed out"):
        resolve_repo("me/large")
    over.set()


def test_a_listing_that_is_cut_is_asked_for_again(hub, monkeypatch):
    commit, answer = hub.add_commit("me/model", FILES), hub.answer

    def hang_up_once(*request):
        monkeypatch.setattr(hub, "answer", answer)
        raise ConnectionResetError

    monkeypatch.setattr(hub, "answer", hang_up_once)
    assert resolve_repo("me/model").commit == commit
    assert hub.answer == answer


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("me/absent", None, "no repo me/absent"),
        ("me/model", "v9", "no revision v9"),
        ("me/gated", None, "is gated"),
        ("./absent", None, "does not exist"),
        ("not/a/repo", None, "neither on this machine nor a Hub repo"),
    ],
)
def test_each_failure_has_its_own_message(hub, name, revision, message):
    hub.add_commit("me/model", FILES)
    hub.add_commit("me/gated", FILES)
    hub.gated.add("me/gated")
    with pytest.raises(KilnError, match=message):
        resolve_repo(name, revision).fetch(FILES)


def test_a_local_folder_is_known_by_its_bytes(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "config.json").write_text("{}")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    original = resolve_repo(str(tmp_path / "a"))
    assert original.checksum == resolve_repo(str(tmp_path / "b")).checksum
    (tmp_path / "b" / "config.json").write_text("[]")
    assert original.checksum != resolve_repo(str(tmp_path / "b")).checksum
    assert (original.commit, original.fetch(["config.json"])) == (None, tmp_path / "a")


def test_a_repo_too_large_for_one_reply_is_listed_whole(hub):
    names = [f"part/{number:04d}.txt" for number in range(2100)]
    hub.add_commit("me/large", dict.fromkeys(names, "x"))
    assert resolve_repo("me/large").files == names
