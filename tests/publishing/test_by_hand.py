import json
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from typer.testing import CliRunner

import lmkiln
from lmkiln.cli.app import app

REPO = "me/model"


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_dry_run_writes_what_an_upload_sends_which_is_only_the_model(hub, release, tmp_path):
    folder = release().model.place
    model = files_in(folder)
    for private in (".env", "train.jsonl", "optimizer.pt", "checkpoint-5/model.safetensors"):
        (folder / private).parent.mkdir(exist_ok=True)
        (folder / private).write_text("private")
    command = ["publish", str(folder), REPO, "--license", "mit", "--language", "en"]
    for _ in range(2):
        written = Path(json.loads(CliRunner().invoke(app, [*command, "--dry-run", "--json"]).stdout)["folder"])
    assert not hub.requests and set(files_in(written)) == {*model, "README.md"}
    assert CliRunner().invoke(app, command).stdout.startswith(f"Published to {hub.url}/{REPO} (private), tag model-")
    assert set(hub.files(REPO)) == {*files_in(written), ".gitattributes"}
    assert files_in(written).items() < hub.files(REPO).items()
    assert lmkiln.publish(written, REPO)["cached"]


def test_a_folders_own_card_changes_only_where_asked(hub, release):
    folder = release().model.place
    (folder / "README.md").write_bytes(
        b"\xef\xbb\xbf---\r\nlicense: other\r\nlicense_name: x\r\ntags: [a]\r\n---\r\nMine."
    )
    lmkiln.publish(folder, REPO, license="mit")
    card = ModelCard(hub.files(REPO)["README.md"].decode())
    assert (card.data.to_dict(), card.text) == ({"license": "mit", "tags": ["a"]}, "Mine.")


def test_mistakes_are_named_and_cost_neither_a_file_nor_an_empty_repo(hub, release, tmp_path):
    folder = release().model.place
    (tmp_path / "notes.txt").write_text("mine")
    mistakes = {
        "OWNER/NAME": (folder, "model", {}),
        "stories@champion": ("stories", REPO, {}),
        "is not a model": (tmp_path, REPO, {}),
        "no empty folder": (folder, REPO, {"dry_run": True, "out": tmp_path}),
        "Add --dry-run": (folder, REPO, {"out": tmp_path / "new"}),
        "Did you mean.*license": (folder, REPO, {"licence": "mit"}),
        "license.*not valid": (folder, REPO, {"license": "mine"}),
    }
    for said, (model, repo, options) in mistakes.items():
        with pytest.raises(lmkiln.KilnError, match=said):
            lmkiln.publish(model, repo, **options)
    assert files_in(tmp_path) == {"notes.txt": b"mine"} and not hub.refs
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    (folder / "lmkiln.json").unlink()
    with pytest.raises(lmkiln.KilnError, match="tokenizer"):
        lmkiln.publish(folder, REPO)
