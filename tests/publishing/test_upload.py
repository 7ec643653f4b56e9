import json
import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from safetensors.torch import load_file, save_file

from lmkiln.publishing.access import check_access
from lmkiln.publishing.upload import is_untouched, upload
from lmkiln.recipe.schema import Publishing
from lmkiln.runtime.errors import KilnError

REPO = "me/model"
PRIVATE, PUBLIC = Publishing(), Publishing(private=False)


def held(release):
    with TemporaryDirectory() as scratch:
        return {name: path.read_bytes() for name, path in release.files(Path(scratch)).items()}


def writes(hub):
    return [path for method, path in hub.requests if method in ("POST", "PUT")]


def test_a_model_goes_as_one_private_tagged_commit_and_repeating_it_writes_nothing(hub, release):
    first = upload(release(), REPO, PRIVATE)
    assert held(release()).items() < hub.files(REPO, "v1").items()
    assert (hub.private, hub.messages[REPO], first.commit) == ({REPO}, ["Publish version 1"], hub.head(REPO))
    hub.requests.clear()
    assert upload(release(), REPO, PRIVATE) == replace(first, cached=True)
    assert is_untouched(first, PRIVATE) and not writes(hub)
    hub.add_commit(REPO, hub.files(REPO) | {"model.safetensors": "someone else's"})
    assert not is_untouched(first, PRIVATE)
    assert not upload(release(), REPO, PRIVATE).cached
    assert hub.files(REPO) == hub.files(REPO, "v1")


def test_the_same_commit_removes_what_transformers_would_load_in_its_place_and_nothing_else(hub, release):
    stale = ["pytorch_model.bin", "model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    stale += ["adapter/adapter_model.safetensors", "adapter_config.json", "chat_template.jinja"]
    kept = ["LICENSE", "notes.md", "other/model.safetensors"]
    hub.add_commit(REPO, dict.fromkeys(stale + kept, "old"))
    upload(release(), REPO, PUBLIC)
    assert set(hub.files(REPO)) == {*held(release()), *kept, "README.md"}
    assert len(hub.messages[REPO]) == 1


def test_a_rollback_finds_its_tag_and_another_model_never_takes_it(hub, release):
    tags = [upload(release(version), REPO, PRIVATE).tag for version in (1, 2, 1)]
    assert tags == ["v1", "v2", "v1"]
    assert hub.files(REPO) == hub.files(REPO, "v1") != hub.files(REPO, "v2")
    stranger = upload(replace(release(2), version=1), REPO, PRIVATE)
    assert stranger.tag.startswith("v1-") and hub.tags[REPO][stranger.tag] == hub.head(REPO)
    assert held(release(1)).items() < hub.files(REPO, "v1").items()


@pytest.mark.parametrize("step", ["/preupload/", "/lfs/", "/large/", "/commit/", "/tag/"])
def test_an_upload_cut_short_leaves_a_whole_model_and_a_rerun_finishes_it(hub, release, step, monkeypatch, caplog):
    upload(release(1), REPO, PRIVATE)
    hub.failing = {step: 503}
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    with pytest.raises(KilnError, match="finishes the job") as failure:
        upload(release(2), REPO, PRIVATE)
    assert held(release(2 if step == "/tag/" else 1)).items() < hub.files(REPO).items()
    assert "made-up-signature" not in str(failure.value) + caplog.text
    hub.failing = {}
    assert not upload(release(2), REPO, PRIVATE).cached
    assert held(release(2)).items() < hub.files(REPO).items()
    assert hub.files(REPO, "v2") == hub.files(REPO) and len(hub.messages[REPO]) == 2


def test_nothing_private_is_sent_to_a_public_repo_and_no_repo_is_made_public(hub, release):
    published = upload(release(), REPO, PRIVATE)
    assert upload(release(), REPO, PUBLIC).private and hub.private == {REPO}
    hub.private.clear()
    hub.requests.clear()
    tries = [(check_access, REPO), (upload, release(2), REPO), (is_untouched, published)]
    for function, *arguments in tries:
        with pytest.raises(KilnError, match="is public"):
            function(*arguments, PRIVATE)
    assert not writes(hub)
    assert not upload(release(), "me/open", PUBLIC).private


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("token", "repo", "said"),
    [
        ("", REPO, "needs a token"),
        ("hf_revoked_long_ago", REPO, "does not accept this token"),
        ("hf_made_up_to_read", REPO, "may not write"),
        ("hf_made_up_to_write", "you/model", "may not write"),
    ],
)
def test_the_check_refuses_a_token_that_could_not_publish(hub, monkeypatch, exists, token, repo, said):
    if exists:
        hub.add_commit(repo, {})
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(KilnError, match=said):
        check_access(repo, PUBLIC)


def test_the_check_finds_a_licence_that_the_hub_would_refuse(hub):
    check_access(REPO, Publishing(license="mit", languages="no"))
    with pytest.raises(KilnError, match=r"(?s)license.*not valid.*publish\.license"):
        check_access(REPO, Publishing(license="mine"))


def scale_weights(folder, factor):
    weights = load_file(folder / "model.safetensors")
    save_file({name: each * factor for name, each in weights.items()}, folder / "model.safetensors")


def drop_merges(folder):
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    spec["model"]["merges"] = spec["model"]["merges"][:20]
    (folder / "tokenizer.json").write_text(json.dumps(spec))


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda folder: scale_weights(folder, 1.05), "files have changed"),
        (lambda folder: scale_weights(folder, float("nan")), "weights are broken"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "does not load"),
        (drop_merges, "files have changed"),
    ],
)
def test_a_copy_that_scores_otherwise_than_the_evaluated_model_is_not_sent(hub, release, damage, said):
    damaged = release()
    damage(damaged.model.place)
    with pytest.raises(KilnError, match=said):
        upload(damaged, REPO, PRIVATE)
    assert not hub.messages[REPO] and not hub.large_files


def test_a_throttled_upload_waits_at_every_step_and_commits_once(hub, release, monkeypatch):
    steps = ["/repos/create", "/auth-check", "/validate-yaml", "/preupload/", "/commit/", "/refs", "/tag/"]
    hub.throttled, pauses = {step: {"RateLimit": '"api";r=0;t=59'} for step in steps}, []
    monkeypatch.setattr("time.sleep", pauses.append)
    upload(release(1), REPO, PRIVATE)
    assert pauses == [60] * len(steps)
    assert held(release(1)).items() < hub.files(REPO, "v1").items() and len(hub.messages[REPO]) == 1
