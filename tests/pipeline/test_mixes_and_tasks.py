import pytest

import lmkiln
from lmkiln.evaluation.summary_text import summary_text
from lmkiln.pipeline.graph import plan
from lmkiln.runtime.errors import KilnError
from lmkiln.tracking.client import connection

MIX = """
data:
  dedup: exact
  holdout: {fraction: 0.15}
  mix:
    prose: {source: prose.jsonl, weight: 3}
    chats: {source: chats.jsonl}
"""
TASKS = """
evaluate:
  tasks:
    pick: {kind: choice, source: pick.jsonl, prompt: "{start}", choices: choices, answer: gold}
    faq: {kind: generate, source: faq.csv, prompt: "{question}", answer: answer}
    mine: {kind: function, function: "metrics:score"}
"""
LEAKED = "Tell me, as briefly as you can, which colour fresh snow has?"


def statuses(summary):
    return {name: stage["status"] for name, stage in summary["stages"].items()}


@pytest.fixture
def team(team):
    team.write("prose.jsonl", [*team.prose(400), *({"text": f"Quiz {n}: {LEAKED} White."} for n in range(4))])
    team.write("chats.jsonl", team.chats(200))
    team.write("pick.jsonl", [{"start": "Zoe saw the green", "choices": ["blood", "grass"], "gold": 1}])
    team.write("faq.csv", f'\ufeffQuestion;Answer\r\n"{LEAKED}";white\r\nAnd what is it with coal?;black\r\n')
    team.write(
        "metrics.py",
        "import pathlib\ndef score(folder):\n    return float(pathlib.Path(__file__).with_name('mark').read_text())\n",
    )
    team.write("mark", "1")
    return team


@pytest.mark.long
def test_a_mix_is_scored_by_part_and_a_new_weight_prepares_nothing_again(team):
    team.recipe("mixed", MIX)
    first = team.run("mixed")
    parts = first["metrics"]["sources"]
    assert first["outcome"] == "promoted" and "# Data report: chats" in team.watcher.report
    assert parts["prose"]["trained_tokens"] / first["metrics"]["trained_tokens"] == pytest.approx(0.75, abs=0.01)
    mean = 0.75 * parts["prose"]["holdout_bits_per_byte"] + 0.25 * parts["chats"]["holdout_bits_per_byte"]
    assert first["metrics"]["holdout_bits_per_byte"] == pytest.approx(mean)
    assert lmkiln.evaluate("mixed@1", team.folder / "mixed.yaml")["holdout_bits_per_byte"] == pytest.approx(mean)
    with connection() as client:
        logged = client.get_run(first["mlflow_run_id"]).data.metrics
    assert logged["sources.chats.trained_tokens"] == parts["chats"]["trained_tokens"]
    assert {stage["status"] for stage in plan(team.spec("mixed")).values()} == {"cached"}

    # Far better on the prose, and so on the whole, but it has given the chats up.
    lopsided = team.run("mixed", {"data.mix.prose.weight": 3000, "train.steps": 60})
    assert [name for name, status in statuses(lopsided).items() if status == "built"] == [
        "mix",
        "train",
        "evaluate",
        "register",
    ]
    assert lopsided["metrics"]["sources"]["prose"]["holdout_bits_per_byte"] < parts["prose"]["holdout_bits_per_byte"]
    assert lopsided["outcome"] == "rejected" and lopsided["verdict"].startswith(
        "In the part chats: Worse than version 1"
    )
    # Nor does it help to take the part out of the recipe.
    without = team.run("mixed", {"data.mix.chats": None, "train.steps": 60})
    assert without["outcome"] == "rejected" and without["verdict"].startswith("In the part chats: Worse")
    assert team.run("mixed", {"train.steps": 90})["outcome"] == "promoted"
    assert {view["part"] for view in lmkiln.inspect(team.folder / "mixed.yaml", limit=1)} == {"prose", "chats"}


def test_tasks_decide_at_the_gate_and_their_questions_are_not_trained_on(team):
    team.recipe("tested", f"data: {{source: prose.jsonl, holdout: {{fraction: 0.15}}}}{TASKS}")
    refused = team.run("tested", {"gate.require.mine": 2})
    assert (refused["outcome"], refused["champion_version"]) == ("rejected", None) and "gate.require" in refused[
        "verdict"
    ]
    assert "holds a question of the task faq" in team.watcher.report
    views = lmkiln.inspect(team.folder / "tested.yaml", limit=0)
    assert not any(LEAKED in view["text"] for view in views if view["split"] == "train")
    assert team.run("tested")["outcome"] == "promoted"

    team.write("mark", "0.9")
    worse = team.run("tested", {"train.steps": 60})
    assert worse["outcome"] == "rejected" and "on the task mine: 0.9 against 1" in worse["verdict"]
    assert "Task mine: 0.9, the champion 1" in summary_text(worse)

    team.write("mark", "1.5")
    waiting = team.run("tested", {"train.steps": 31, "gate.metric": "mine", "gate.promote": "manual"})
    assert (waiting["outcome"], waiting["champion_version"], team.watcher.events) == ("held", 2, [("tested", "held")])
    assert "Better than version 2 on the task mine" in waiting["verdict"] and "lmkiln promote tested 4" in summary_text(
        waiting
    )


@pytest.mark.parametrize(
    ("file", "content", "says"),
    [
        ("chats.jsonl", "\n", "data.mix.chats: .*empty"),
        (
            "faq.csv",
            "query,answer\nWhy is it so?,Because\n",
            'evaluate.tasks.faq: faq.csv, line 2 has no column "question"',
        ),
        ("pick.jsonl", '{"start": "A", "choices": ["b", "c"], "gold": 2}', "line 1: the answer .*2.* is none of the 2"),
        ("metrics.py", "import absent", "evaluate.tasks.mine: .*cannot be imported"),
    ],
)
def test_bad_input_is_refused_before_any_training(team, monkeypatch, file, content, says):
    monkeypatch.setattr("lmkiln.training.stage.launch", lambda *_: pytest.fail("It trained."))
    team.recipe("bad", MIX + TASKS)
    team.write(file, content)
    with pytest.raises(KilnError, match=says):
        team.run("bad")
