import json
import subprocess
import sys

# `datasets` reads HF_ENDPOINT when it is imported, so it runs in a process of its own.
SCRIPT = """
import json, sys
from lmkiln import KilnError
from lmkiln.recipe.data import Origin
from lmkiln.sources.resolving import resolve_source

for settings in json.loads(sys.argv[1]):
    try:
        source = resolve_source(Origin(**settings))
        files = {file.name: file.kind.format for file in source.files}
        print(json.dumps({"files": files, "notes": source.notes, "imported": "datasets" in sys.modules}))
    except KilnError as error:
        print(json.dumps(str(error)))
"""
CARD = """---
configs:
- config_name: en
  data_files: [{split: train, path: en/learn-*}, {split: validation, path: en/check-*}]
- config_name: de
  data_files: [{split: train, path: de/learn-*}]
---
"""
ROW = '{"text": "a"}\n'


def resolve_each(*origins):
    run = subprocess.run([sys.executable, "-c", SCRIPT, json.dumps(origins)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


def test_config_split_and_revision(hub):
    names = ["en/learn-0.jsonl", "en/learn-1.jsonl", "en/check-0.jsonl", "de/learn-0.jsonl"]
    commit = hub.add_commit(
        "me/set", {"README.md": CARD} | {name: ROW + " " * i for i, name in enumerate(names)}, "dataset"
    )
    hub.add_commit("me/set", {"train.txt": "a\nb\n", "test.txt": "c\n"}, "dataset", ref="v1")
    source = {"source": "hf://datasets/me/set"}
    english = {**source, "config": "en"}

    train, no_config, wrong_config, wrong_split, old = resolve_each(
        english, source, {**source, "config": "fr"}, {**english, "split": "test"}, {**source, "revision": "v1"}
    )
    assert list(train["files"]) == names[:2]
    assert train["notes"] == [
        f"me/set on the Hub, at commit {commit}.",
        "me/set: read the config en, and not de.",
        "me/set: read the split train, and not validation.",
    ]
    assert all("'en', 'de'" in message and "data.config" in message for message in (no_config, wrong_config))
    assert "Its splits are train, validation" in wrong_split
    assert old["files"] == {"train.txt": "lines"}
    assert set(hub.downloads()) == {"README.md", *names[:2], "train.txt"}

    hub.requests.clear()
    again, validation = resolve_each(english, {**english, "split": "validation"})
    assert again == {**train, "imported": False}
    assert list(validation["files"]) == hub.downloads() == ["en/check-0.jsonl"]


def test_a_gated_data_set_is_called_gated(hub):
    hub.add_commit("me/set", {"README.md": CARD, "en/learn-0.jsonl": ROW}, "dataset")
    hub.gated.add("me/set")
    (message,) = resolve_each({"source": "hf://datasets/me/set"})
    assert "gated" in message and "HF_TOKEN" in message and "data.config" not in message
