import json

import pyarrow as pa
import pytest
from typer.testing import CliRunner

from lmkiln.cli.tokenizer import app
from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.training import train
from tests.hub_stand_in import hub_stand_in


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def folders(tmp_path):
    for kind in ("bpe", "whitespace"):
        (tmp_path / kind).mkdir()
        train(kind, [pa.array(["red green red green"])], None, [])[0].write(tmp_path / kind)
    return tmp_path


@pytest.fixture
def hub(folders):
    with hub_stand_in(folders / "hf") as hub:
        for ref, kind in (("main", "bpe"), ("words", "whitespace")):
            files = {path.name: path.read_bytes() for path in (folders / kind).iterdir()}
            hub.add_commit("owner/model", files | {"model.safetensors": "weights"}, ref=ref)
        hub.add_commit("owner/gated", files)
        hub.gated.add("owner/gated")
        hub.add_commit("owner/weights", {"model.gguf": "weights"})
        yield hub


def test_convert_checks_every_file_after_check(folders):
    (folders / "a.txt").write_text("one\ntwo")
    (folders / "b.py").write_text("three")

    def texts_checked(*checks):
        return json.loads(run("convert", folders / "bpe", "--out", folders / "out", "--json", *checks))["texts_checked"]

    lines, passages = 3, 1
    assert texts_checked("--check", folders / "a.txt", folders / "b.py") == texts_checked() + lines + passages


def test_convert_takes_a_hub_repo_at_a_revision_and_leaves_its_weights(hub, folders):
    printed = run("convert", "owner/model", "--revision", "words", "--out", folders / "out")
    assert "4 tokens, from tokenizer.json" in printed
    assert sorted(hub.downloads()) == ["tokenizer.json", "tokenizer_config.json"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["owner/absent"], "no repo owner/absent"),
        (["owner/model", "--revision", "v9"], "no revision v9"),
        (["owner/gated"], "owner/gated is gated"),
        (["owner/weights"], r"holds no tokenizer.* It has model\.gguf"),
        (["owner/model", "--check", "absent.txt"], r"absent\.txt does not exist. Correct --check"),
        (["owner/model", "owner/gated"], "one source at a time"),
    ],
)
def test_each_fault_of_a_source_has_its_own_message(arguments, message, hub, folders):
    with pytest.raises(KilnError, match=message):
        run("convert", *arguments, "--out", folders / "out")
    assert not (folders / "out").exists()


def test_compare_gives_each_tokenizers_figures(folders):
    (folders / "texts.csv").write_text("title,body\nsome title,red green\nanother title,red pink\n")
    arguments = ("compare", folders / "bpe", folders / "whitespace", "--on", folders / "texts.csv", "data.text=body")
    bpe, words = json.loads(run(*arguments, "--json"))["tokenizers"]
    assert (bpe["bytes_per_token"], bpe["unknown_rate"], bpe["round_trip_losses"]) == (17 / 8, 0, 0)
    assert run(*arguments).splitlines()[-1].split() == [words["tokenizer"], "4", "4.25", "25.00%", "1"]
