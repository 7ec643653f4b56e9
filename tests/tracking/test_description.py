import html
import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from lmkiln.tracking.claims import Claim
from lmkiln.tracking.markdown import as_text
from lmkiln.tracking.results import log_evaluation, log_start, log_verdict, loss_plot
from lmkiln.tracking.runs import DataSet, RunDescription

HISTORY = [{"kind": "point", "step": step, "values": {"loss": 6 / step}} for step in (1, 2, 3)] + [
    {"kind": "point", "step": 3, "values": {"interim_holdout_loss": 3.0}}
]


@pytest.fixture
def trained(client, name, tmp_path):
    client.create_registered_model(name)

    def train(key, parameters, tags, sample, report="# Data report\n\n- 9 documents"):
        data = [DataSet("training", ["s3://bucket/books"], key * 8, {"files": 1})]
        run = log_start(Claim(name, key), RunDescription(parameters, tags, {"data_report.md": report}, data))
        (folder := tmp_path / key).mkdir()
        (folder / "samples.json").write_text(json.dumps([{"conditions": {}, "text": sample}] * 9))
        scores = {"holdout_loss": 2.0, "holdout_bits_per_byte": 1.5}
        weights = SimpleNamespace(train_seconds=1, best_step=3, history=HISTORY)
        log_evaluation(name, run, weights, SimpleNamespace(key=key, path=folder, metrics=scores, conditions={}), None)
        return client.create_model_version(name, str(folder), run.info.run_id)

    return train


def rows(note):
    rendered = MarkdownIt().enable("table").render(note)
    cells = (re.findall(r"<t[dh]>(?:<p>)?(.*?)(?:</p>)?</t", row)[::2] for row in rendered.split("<tr>")[1:])
    return [[*map(html.unescape, row)] for row in cells]


def test_a_run_says_its_verdict_what_changed_and_what_both_models_write(client, name, trained):
    same = {"version.python": "3.11", "checksum.tokenizer": "c" * 64}
    old = {"checksum.data": "a" * 64, "data.documents": "1,000", "version.torch": "2.1"}
    new = {"checksum.data": "b" * 64, "data.documents": "1,400", "version.torch": "2.2"}
    champion = trained("k1", {"train": {"lr": 0.1, "steps": 5}, "plan": {"lr": 0.1}}, same | old, "Old | <b>words</b>")
    version = trained("k2", {"train": {"lr": 0.2, "steps": 5, "seed": 1}}, same | new, "New\n*words*")
    log_verdict(version, "rejected", "It is worse.", champion)
    run = client.get_run(version.run_id)
    note = run.data.tags["mlflow.note.content"]
    assert run.info.run_name == f"{name} v2: new data, train.lr=0.2, train.seed=1"
    assert client.get_run(champion.run_id).info.run_name == f"{name}: from scratch on books"
    assert note.startswith("**Rejected.** It is worse.\n") and note.endswith("### Data report\n\n- 9 documents")
    assert re.findall(r"- \*\*(.*)", note) == [
        "Data:** documents 1,000 → 1,400",
        "Data:** checksum of data aaaaaaaa → bbbbbbbb",
        "Code:** torch 2.1 → 2.2",
        "Recipe:** train.lr 0.1 → 0.2",
        "Recipe:** train.seed not set → 1",
    ]
    assert rows(note) == [["This run", "Champion (version 1)"], *[["New *words*", "Old | <b>words</b>"]] * 4]


def test_long_and_odd_values_break_nothing(client, trained):
    def recipe(last):
        many = {f"key {number}/{'é' * 300}{number}": "<" * 7000 + last for number in range(120)}
        return {"model": {"config": many}, "data": {"source": "caf\udce9\0.txt"}}

    champion = trained("k1", recipe("a"), {}, "*" * 50_000)
    client.delete_run(champion.run_id)
    version = trained("k2", recipe("b"), {}, "&" * 50_000, "# Data report\n" + "- a line\n" * 5000)
    log_verdict(version, "promoted", "[" * 9000, champion)
    run = client.get_run(version.run_id)
    note = run.data.tags["mlflow.note.content"]
    assert len(run.data.params) == 121
    assert re.findall("### (.*)", note) == ["Changes since the champion (version 1)", "Samples", "Data report"]
    assert note.endswith("- a line\n\n…")
    # The values differ only past the length that MLflow keeps.
    assert "**Recipe:** model.config.key 0" in note


@given(st.lists(st.sampled_from([*"\\`*_[]()<>|&~!#:;ab1", " a", "&lt;", "http://x", "<img src=x>"])).map("".join))
def test_text_stays_text_in_a_table(text):
    assert rows(f"| a |\n| --- |\n| {as_text(text)} |")[1:] == [[text.strip()]]


def test_the_plot_has_the_training_and_the_held_out_losses(monkeypatch):
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: drawn.extend(figure.axes[0].lines))
    loss_plot(HISTORY)
    curves = {line.get_label(): line.get_xydata().tolist() for line in drawn}
    assert curves == {"training": [[1, 6], [2, 3], [3, 2]], "held out": [[3, 3]]}
