"""Preference data through the whole graph, with MLflow, and with training in this process."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from lmkiln.evaluation.summary_text import ranking_text, summary_text
from lmkiln.pipeline.context import Context
from lmkiln.pipeline.graph import plan
from lmkiln.pipeline.retraining import retrain
from lmkiln.pipeline.sweep import run_sweep
from lmkiln.recipe.grid import load_trials
from lmkiln.recipe.loading import load_recipe
from lmkiln.tracking.client import connection
from lmkiln.training import reference, stage
from tests.training.preference_data import GRUMBLES, THANKS, WORDS, marks, pairs, save_base, write
from tests.training.test_preferences import in_this_process


@dataclass
class Project:
    folder: Path

    def settings(self, overrides=None):
        own = {
            "name": "polite",
            "data.source": str(self.folder / "data"),
            "model.pretrained": str(self.folder / "base"),
        }
        quick = {"train.precision": "fp32", "train.device": "cpu", "sampling.max_new_tokens": 2}
        return own | quick | {"data.holdout.fraction": 0.3} | (overrides or {})

    def night(self, overrides=None):
        return retrain(Context(), load_recipe([], self.settings(overrides)))


@pytest.fixture
def project(tmp_path, monkeypatch):
    for module in (reference, stage):
        monkeypatch.setattr(module, "launch", in_this_process)
    save_base(tmp_path / "base")
    (tmp_path / "data").mkdir()
    return Project(tmp_path)


def test_nights_on_pairs(project):
    write(pairs(160), project.folder / "data/first.jsonl")
    brief = {"train.steps": 2, "train.lr": 1e-3}
    first = project.night(brief)
    assert first["verdict"].startswith("Better than its base: a preference accuracy of")
    assert f"Held-out preference accuracy {first['metrics']['preference_accuracy']:.1%}" in summary_text(first)
    with connection() as client:
        logged = client.get_run(first["mlflow_run_id"]).data.metrics
    assert logged["preference_accuracy"] == first["metrics"]["preference_accuracy"] > 0.5
    stages = plan(load_recipe([], project.settings(brief | {"train.beta": 0.2})))
    assert (stages["reference"]["status"], stages["train"]["status"]) == ("cached", "would run")

    longer = {"train.steps": 12, "train.lr": 3e-3}
    assert project.night(longer)["verdict"].startswith("Better than version 1: a preference accuracy")
    collapsed = project.night({"train.steps": 12, "train.lr": 0.3, "train.beta": 0.001})
    assert collapsed["metrics"]["preference_accuracy"] > 0.5
    assert collapsed["verdict"].startswith("Good answers have collapsed")
    assert project.night(brief | {"train.seed": 1})["verdict"].startswith("Worse than version 2")

    write(pairs(60, seed=1, good=GRUMBLES, bad=THANKS), project.folder / "data/swapped.jsonl")
    held = project.night(longer)
    assert (held["outcome"], held["champion_version"]) == ("held", 2)
    assert held["verdict"].endswith("swapped in swapped.jsonl.")


@pytest.mark.long
def test_a_bad_answer_may_be_junk_and_is_in_no_score_of_next_token(project):
    write(marks(150), project.folder / "data/first.jsonl")
    settings = {"train.steps": 8, "train.lr": 3e-3}
    first = project.night(settings)
    assert first["outcome"] == "promoted"
    loops = [
        row | {"label": False, "completion": [{"role": "assistant", "content": f"{WORDS[-number % 9]} " * 150}]}
        for number, row in enumerate(marks(20, seed=1))
    ]
    write(loops, project.folder / "data/loops.jsonl")
    assert project.night(settings)["outcome"] != "held"
    plain = project.night(settings | {"train.objective": "next_token"})["metrics"]
    assert plain["preference_accuracy"] is None
    assert plain["base_bits_per_byte"] == pytest.approx(first["metrics"]["base_bits_per_byte"], rel=0.05)


@pytest.mark.long
def test_a_sweep_ranks_by_preference_accuracy_and_puts_a_collapsed_trial_last(project):
    write(pairs(160), project.folder / "data/first.jsonl")
    grid = {"train.lr": [0.3, 1e-7, 3e-3]}
    trials = load_trials([], grid, project.settings({"train.steps": 12, "train.beta": 0.001}))
    sweep = run_sweep(Context(), trials, grid)
    assert [trial["values"]["train.lr"] for trial in sweep["trials"]] == [3e-3, 1e-7, 0.3]
    assert sweep["trials"][2]["preference_accuracy"] > sweep["trials"][1]["preference_accuracy"]
    assert "(collapsed)" in ranking_text(sweep).splitlines()[3]


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "objective"),
    [("dpo_en_demo.json", "dpo"), ("harmless-base-test.jsonl.gz", "dpo"), ("kto_en_demo.json", "kto")],
)
def test_real_preferences_train_as_they_are(project, shared_data, file, objective):
    save_base(project.folder / "base", (shared_data / "chats/kto_en_demo.json").read_text("utf-8").splitlines())
    source = {"data.source": str(shared_data / "chats" / file), "data.holdout.fraction": 0.03}
    summary = project.night(source | {"train.steps": 2, "train.lr": 1e-3})
    assert summary["plan"]["objective"] == objective
    assert summary["metrics"]["preference_margin"] != 0


@pytest.mark.long
def test_a_base_of_ones_own_gets_a_rate_that_teaches_it_to_chat(project):
    chats = [{"messages": row["prompt"] + row["chosen"]} for row in pairs(200)]
    write([{"text": row["prompt"][0]["content"]} for row in pairs(600)], project.folder / "data/text.jsonl")
    sizes = {"model.config": {"hidden_size": 64, "num_attention_heads": 2}, "model.depth": 2, "train.steps": 10}
    own = project.night(sizes | {"model.pretrained": None, "tokenizer.vocab_size": 360})["model_dir"]
    tuning = {"name": "chat", "data.source": write(chats, project.folder / "chats.jsonl")}
    tuned = project.night(tuning | {"model.pretrained": own, "tokenizer.chat_template": "chatml"})
    assert tuned["metrics"]["holdout_bits_per_byte"] < 0.85 * tuned["metrics"]["base_bits_per_byte"]
    assert json.loads(Path(tuned["model_dir"], "lmkiln.json").read_text())["from_scratch"]

    # Another's base keeps the gentle rate, also after lmkiln has tuned it once.
    once = project.night(tuning | {"name": "other", "train.steps": 1})
    twice = project.night(tuning | {"name": "again", "train.steps": 1, "model.pretrained": once["model_dir"]})
    assert once["plan"]["lr"] == twice["plan"]["lr"] == 1e-4
