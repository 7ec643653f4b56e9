import shutil

import pytest
from huggingface_hub import constants, hf_hub_download

from lmkiln.errors import KilnError
from lmkiln.sources.repos import resolve_repo
from lmkiln.store.stage import WouldBuild, looking_only

FILES = {"config.json": "{}", "model.safetensors": "weights"}


def test_a_hub_repo_is_known_by_its_commit_and_downloads_only_what_is_fetched(hub):
    commit = hub.add_commit("me/model", FILES)
    repo = resolve_repo("me/model")
    assert (repo.commit, repo.checksum, repo.files) == (commit, commit, list(FILES))
    with looking_only(), pytest.raises(WouldBuild):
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
    commit = hub.add_commit("me/model", FILES)
    hub.add_commit("me/by-others", FILES)
    resolve_repo("me/model").fetch(["config.json"])
    whole = resolve_repo("me/by-others").checksum
    hf_hub_download("me/by-others", "config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    ours, theirs = resolve_repo("me/model"), resolve_repo("me/by-others")
    assert (ours.files, ours.checksum) == (list(FILES), commit)
    with pytest.raises(KilnError, match="Cannot reach the Hub"):
        ours.fetch(FILES)
    theirs.fetch(["config.json"])
    assert theirs.files == ["config.json"]
    assert whole != theirs.checksum == resolve_repo("me/by-others").checksum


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
