import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import lmkiln
from lmkiln.cli.app import app
from lmkiln.recipe.loading import split_arguments

TEXTS = [f"Caption number {n}" for n in range(30)]


@pytest.fixture
def arguments(tmp_path):
    """The shipped recipe for COCO's own captions, on a file in their format."""
    annotations = [{"id": n, "image_id": n // 2, "caption": f" {text}.\n"} for n, text in enumerate(TEXTS)]
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in range(15)]
    (tmp_path / "captions.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    return ["inspect", "coco-captions", f"data.source={tmp_path / 'captions.json'}", "data.holdout.fraction=0.3"]


def output(*words):
    return CliRunner().invoke(app, list(words), catch_exceptions=False).stdout


def test_json_has_a_line_for_each_document_in_source_order(arguments):
    lines = [json.loads(line) for line in output(*arguments, "--json", "--limit", "0").splitlines()]
    assert [line["text"] for line in lines] == [f"Caption: {text}" for text in TEXTS]
    assert {line["split"] for line in lines} == {"train", "holdout"}
    assert [line["split"] for line in lines[::2]] == [line["split"] for line in lines[1::2]]


def test_python_gives_the_lines_of_json(arguments):
    lines = [json.loads(line) for line in output(*arguments, "--json", "--tokens").splitlines()]
    assert len(lines) == 10
    assert lmkiln.inspect(*split_arguments(arguments[1:]), tokens=True) == lines


def test_tokens_show_what_is_learned(arguments):
    line = json.loads(output(*arguments, "--json", "--tokens", "--limit", "1"))
    assert (line["ids"][-3:], line["loss_mask"]) == ([1271, 657, 50256], [0, 0, 0, 1, 1, 1, 1])
    assert output(*arguments, "--tokens", "--limit", "1").splitlines()[1:3] == [
        "no loss  Ca│ption│:",
        "loss      Caption│ number│ 0│<|endoftext|>",
    ]


def test_a_documents_control_codes_do_not_reach_the_terminal(tmp_path):
    (tmp_path / "recipe.yaml").write_text("name: plain\ndata: {source: text.txt}")
    (tmp_path / "text.txt").write_text("a\x1b[2Jb\x07\nc")
    assert "a\\x1b[2Jb\\x07\nc" in output("inspect", str(tmp_path / "recipe.yaml"))


def test_it_starts_no_service_and_imports_nothing_slow(arguments, home):
    slow = "{'prefect', 'mlflow', 'torch', 'transformers', 'datasets'}"
    program = (
        f"import sys; from lmkiln.cli.app import app; app(standalone_mode=False); print({slow} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=True)
    assert printed.stdout.splitlines()[-1] == "set()"
    assert not (home / "services").exists()


def test_chats_are_shown_in_their_template_with_the_answers_in_colour(tmp_path):
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}] * 2
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 20)
    (tmp_path / "recipe.yaml").write_text("name: c\ndata: {source: chats.jsonl}\ntokenizer: {chat_template: chatml}")
    words = ["inspect", str(tmp_path / "recipe.yaml"), "--limit", "1"]
    assert "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n" in output(*words)
    coloured = CliRunner().invoke(app, [*words, "--tokens"], color=True).stdout
    assert coloured.count("\x1b[32m") == coloured.count("\x1b[32mHello│<|im_end|>\x1b[0m") == 2


def test_without_the_data_of_coco_it_offers_commands_to_paste():
    command = [Path(sys.executable).with_name("lmkiln"), "inspect", "coco", "--limit", "1"]
    options = {"env": os.environ | {"HF_HUB_OFFLINE": "1"}, "capture_output": True, "text": True}
    offered = subprocess.run(command, **options).stderr.splitlines()[-1]
    assert offered == "lmkiln inspect coco --limit 1 data.source=builtin://captions"
    shown = subprocess.run([command[0], *offered.split()[1:]], **options, check=True).stdout
    assert "Similarity: " in shown
    assert "photo of a" in shown
