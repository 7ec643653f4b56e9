import pytest
from ruamel.yaml import YAML

from tests.flows.conftest import ROOT
from tests.pipeline.conftest import COLOURS, Team

SMALL = {"train": {"steps": 30, "batch_size": 8}, "sampling": {"max_new_tokens": 3}}


@pytest.mark.long
def test_the_assistant_deployment_goes_from_text_to_chats_to_preferences(project, prefect):
    team, yaml = Team(project.folder), YAML()
    for number, name in enumerate(("web", "stories")):
        team.write(f"{name}.jsonl", team.prose(300, seed=number))
    team.write("chats.jsonl", team.chats(300))
    asked = [
        (f"{number}: say the colour of {thing}.", colour) for number in range(75) for thing, colour in COLOURS.items()
    ]
    team.write(
        "pairs.jsonl", [{"prompt": prompt, "chosen": colour, "rejected": "Bob took it"} for prompt, colour in asked]
    )
    local = {
        "assistant-base": {"mix": {name: {"source": f"{name}.jsonl"} for name in ("web", "stories")}},
        "assistant-chat": {"source": "chats.jsonl"},
        "assistant": {"source": "pairs.jsonl"},
    }
    for name, data in local.items():
        recipe = yaml.load(ROOT / f"deployments/{name}.yaml")
        recipe["model"]["context_length"] = 128
        yaml.dump({**recipe, **SMALL, "data": data}, project.folder / f"{name}.yaml")

    project.shell("lmkiln up && prefect deployment run train-lm/assistant -p recipe=assistant.yaml --watch")
    runs = prefect.post("/flow_runs/filter").json()
    assert sorted(run["name"] for run in runs if run["parent_task_run_id"]) == ["assistant-base", "assistant-chat"]
    assert {run["state_type"] for run in runs if run["start_time"]} == {"COMPLETED"}
    again = project.json("lmkiln train assistant.yaml")
    assert again["plan"]["objective"] == "dpo" and again["metrics"]["preference_accuracy"] > 0.5
    assert {stage["status"] for stage in again["stages"].values()} == {"cached", "skipped"}
