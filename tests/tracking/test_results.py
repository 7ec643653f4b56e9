"""What a run and a version show: the review, the description and the name."""

import html
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from lmkiln.tracking.claims import Claim, ending_as_the_block_does, holding
from lmkiln.tracking.description import NOTE_TAG, OWN_TEXT_TAG, as_text, describe_run, table
from lmkiln.tracking.history import recent_runs
from lmkiln.tracking.promotion import CROWNED_TAG, OUTCOME_TAG, VERDICT_TAG, promote
from lmkiln.tracking.results import log_evaluation, log_start, log_verdict
from lmkiln.tracking.review import Headline, loss_plot
from lmkiln.tracking.runs import DataSet, RunDescription, finished_run

HISTORY = [{"kind": "point", "step": step, "values": {"loss": 6 / step}} for step in (1, 2, 3)] + [
    {"kind": "point", "step": 3, "values": {"interim_holdout_loss": 3.0}}
]


@pytest.fixture
def trained(client, name, tmp_path_factory):
    client.create_registered_model(name)

    def train(key, parameters=None, tags=None, sample="", report="# Data report\n\n- 9 documents"):
        data, folder = [DataSet("training", ["s3://bucket/books"], key * 8, {})], tmp_path_factory.mktemp("scores")
        (folder / "samples.json").write_text(json.dumps([{"conditions": {}, "text": sample}] * 9))
        scores = {"holdout_loss": 2.0, "holdout_bits_per_byte": 1.5}
        weights = SimpleNamespace(train_seconds=1, best_step=3, history=HISTORY)
        with holding(claim := Claim(name, key)), ending_as_the_block_does(claim):
            run = log_start(claim, RunDescription(parameters or {}, tags or {}, {"data_report.md": report}, data))
            evaluation = SimpleNamespace(key=key, path=folder, metrics=scores, conditions={})
            log_evaluation(name, run, weights, evaluation, evaluation.metrics, key)
        return client.create_model_version(name, str(folder), run.info.run_id)

    return train


def review(client, version):
    return Path(client.download_artifacts(version.run_id, "review.html")).read_text()


def texts(page, element):
    found = re.findall(rf"<{element}\b[^>]*>(.*?)</{element}>", page)
    return [html.unescape(re.sub("<.*?>", "", each)) for each in found]


def note(client, version):
    return client.get_run(version.run_id).data.tags[NOTE_TAG]


def test_a_run_says_its_verdict_what_changed_and_what_both_models_write(client, name, trained):
    same = {"version.python": "3.11", "checksum.tokenizer": "c" * 64}
    old = {"checksum.data": "a" * 64, "data.documents": "1,000", "version.torch": "2.1"}
    new = {"checksum.data": "b" * 64, "data.documents": "1,400", "version.torch": "2.2"}
    champion = trained("k1", {"train": {"steps": 5}, "plan": {"lr": 0.1}}, same | old, "Old | <b>words</b>")
    version = trained("k2", {"train": {"lr": 0.2, "steps": 5, "seed": 1}}, same | new, "New\n*words*")
    log_verdict(version, "rejected", "It is <worse>.", champion)
    page = review(client, version)
    assert client.get_run(version.run_id).info.run_name == f"{name} v2: new data, train.lr=0.2, train.seed=1"
    assert client.get_run(champion.run_id).info.run_name == f"{name}: from scratch on books"
    assert texts(page, "p") == ["Rejected. It is <worse>.", "Held-out loss 2.0000, 1.5000 bits per byte."]
    assert texts(page, "li") == [
        "Recipe: train.lr 0.1 (default) → 0.2",
        "Recipe: train.seed 0 (default) → 1",
        "Data: documents 1,000 → 1,400",
        "Data: checksum of data aaaaaaaa → bbbbbbbb",
        "Code: torch 2.1 → 2.2",
        "9 documents",
    ]
    assert texts(page, "th") == ["This run", "Champion (version 1)"]
    assert texts(page, "td") == ["New *words*", "Old | <b>words</b>"] * 4
    assert re.match(r"\*\*Rejected.\*\* It is &#60;worse&#62;. Held-out loss 2.* \[Review]\(#/", note(client, version))
    assert client.get_model_version(name, "2").description == note(client, version)


def test_long_and_odd_values_break_nothing(client, trained):
    def recipe(last):
        many = {f"key {number}/{'é' * 300}{number}": "<" * 7000 + last for number in range(120)}
        return {"model": {"config": many}, "data": {"source": "caf\udce9\0.txt"}}

    champion = trained("k1", recipe("a"), {}, "*" * 50_000)
    client.delete_run(champion.run_id)
    version = trained("k2", recipe("b"), {}, "&" * 50_000, "- <script>x</script> {{ 1 }}")
    log_verdict(version, "promoted", "caf\udce9\0 \\1" + "[" * 9000, champion)
    lines = texts(review(client, version), "li")
    # The values differ only past the length that MLflow keeps.
    assert sum(line.startswith("Recipe: model.config.key ") for line in lines) == 120
    assert lines[-1] == "<script>x</script> {{ 1 }}"


def test_a_finished_run_is_never_opened_again(client, name, trained):
    first = trained("k1")
    before = client.get_run(first.run_id).to_dictionary(), review(client, first)
    again = trained("k1")
    assert (client.get_run(first.run_id).to_dictionary(), review(client, first)) == before
    assert note(client, again).startswith("**Repeated.** ")
    assert finished_run(client, name, "k1", "k1").info.run_id == first.run_id


def test_a_later_verdict_on_the_same_model_changes_only_the_headline(client, name, trained):
    first, other = trained("k1"), trained("k2")
    log_verdict(first, "promoted", "The first.", None)
    before = review(client, first)
    log_verdict(client.create_model_version(name, first.source, first.run_id), "rejected", "Worse.", other)
    old, new = texts(before, "p")[0], texts(review(client, first), "p")[0]
    assert new == "Rejected. Worse. This is version 3. The same model was judged before as version 1."
    assert (old, review(client, first).partition("</p>")[2]) == ("Promoted. The first.", before.partition("</p>")[2])
    assert client.get_run(first.run_id).info.run_name == f"{name} v1, v3: from scratch on books"
    assert client.get_model_version(name, "1").description.startswith("**Promoted.** The first.")


def test_a_rollback_heads_both_runs_and_versions_and_keeps_what_people_wrote(client, name, trained):
    first, second = trained("k1"), trained("k2")
    for version in (first, second):
        log_verdict(version, "promoted", "Better.", None)
        for tag, value in {OUTCOME_TAG: "promoted", VERDICT_TAG: "Better.", CROWNED_TAG: "true"}.items():
            client.set_model_version_tag(name, version.version, tag, value)
    client.set_registered_model_alias(name, "champion", "2")
    client.set_tag(second.run_id, NOTE_TAG, f"{note(client, second)}\n\nIt rambles.")
    client.update_model_version(name, "2", "Do not ship.")

    promote(client, client.get_model_version(name, "1"))
    assert [texts(review(client, each), "p")[0] for each in (first, second)] == [
        "Promoted by hand, in place of version 2. At the gate, version 1 was promoted. Better.",
        "Rolled back to version 1. At the gate, version 2 was promoted. Better.",
    ]
    assert re.fullmatch(r"\*\*Rolled back to version 1\.\*\* .*\n\nIt rambles\.", note(client, second))
    assert re.fullmatch(r"\*\*Rolled back .*\n\nDo not ship\.", client.get_model_version(name, "2").description)
    assert [run["override"] for run in recent_runs(name, 0)] == [
        "Rolled back to version 1.",
        "Promoted by hand, in place of version 2.",
    ]


@pytest.mark.parametrize(
    ("written", "wanted"),
    [
        ("Mine.\n\n**Training.** And more.", "Mine.\n\n**Failed.** Twice. And more."),
        ("Only mine.", "**Failed.** Twice.\n\nOnly mine."),
        ("**Training, slowly.**", "**Failed.** Twice.\n\n**Training, slowly.**"),
        ("x" * 7999, "x" * 7999),
    ],
    ids=["around ours", "in its place", "within it", "with no room left"],
)
def test_what_a_person_wrote_outlives_every_update(client, name, written, wanted):
    run_id = Claim(name, "key").start(client, RunDescription()).info.run_id
    describe_run(client, run_id, Headline("Training"))
    client.set_tag(run_id, NOTE_TAG, written)
    for cause in ("Once.", "Twice."):
        describe_run(client, run_id, Headline("Failed", cause))
    assert client.get_run(run_id).data.tags[NOTE_TAG] == wanted


@pytest.mark.parametrize("line", ["**Promoted.** Better.", "**Mine.** Keep it."])
def test_a_run_of_the_last_release_loses_only_its_own_headline(client, name, line):
    run = Claim(name, "key").start(client, RunDescription(tags={NOTE_TAG: f"{line}\n\n### Samples"}))
    assert OWN_TEXT_TAG not in run.data.tags
    describe_run(client, run.info.run_id, Headline("Rolled back"))
    kept = f"{line}\n\n" * ("Mine" in line)
    assert client.get_run(run.info.run_id).data.tags[NOTE_TAG] == f"**Rolled back.**\n\n{kept}### Samples"


@given(st.lists(st.sampled_from([*"\\`*_[]()<>|&~!#:;ab1", " a", "&lt;", "http://x", "<img src=x>"])).map("".join))
def test_text_stays_text_in_a_table(text):
    rendered = MarkdownIt().enable("table").render(table(["a", "b"], [[as_text(text), "c"]]))
    assert texts(rendered, "td")[::2] == [text.strip(), "c"]


def test_the_plot_has_the_training_and_the_held_out_losses(monkeypatch):
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: drawn.extend(figure.axes[0].lines))
    loss_plot(HISTORY)
    curves = {line.get_label(): line.get_xydata().tolist() for line in drawn}
    assert curves == {"training": [[1, 6], [2, 3], [3, 2]], "held out": [[3, 3]]}
