"""Some nights in the life of a model, with a real server, worker and MLflow, and the Hub's client at a stand-in."""

import json
import random
import re
import shutil
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from mlflow import MlflowClient

from tests.hub_stand_in import hub_stand_in, serving

pytestmark = pytest.mark.long
MANUAL = (Path(__file__).parents[2] / "docs/retraining.md").read_text()
REPO = "me/counting"
RECIPE = """
name: counting
data: {source: texts, holdout: {fraction: 0.2}}
tokenizer: {vocab_size: 300}
model: {depth: 2, context_length: 32, config: {hidden_size: 32, num_attention_heads: 2}}
retrain: {keep_rejected: 1}
train:
  steps: 60
  batch_size: 8
"""
PUBLISHING = f"publish: {{repo: {REPO}}}\n"


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.texts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def webhook():
    with serving(Webhook) as server:
        server.texts = []
        yield server


@pytest.fixture
def hub(project, tmp_path):
    with hub_stand_in(tmp_path / "hf") as hub:
        project.environment |= hub.environment
        yield hub


def write_texts(folder, words, files, count=400):
    """Enough files make several shards."""
    draw = random.Random(0)
    folder.mkdir(parents=True)
    for number in range(files):
        spans = ((draw.randrange(100), draw.randrange(5, 25)) for _ in range(count // files))
        texts = (" ".join(words[n % len(words)] for n in range(start, start + length)) for start, length in spans)
        (folder / f"{number}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def test_a_scheduled_model_stays_fresh_and_only_a_better_one_reaches_the_hub(project, prefect, hub, webhook):
    recipe, store = project.folder / "counting.yaml", project.folder / ".lmkiln/store"

    def runs():
        wanted = {"deployments": {"id": {"any_": [deployment]}}, "sort": "EXPECTED_START_TIME_ASC"}
        return prefect.post("/flow_runs/filter", json=wanted).json()

    def tick(**details):
        state = {"type": "SCHEDULED", "state_details": details}
        return prefect.post(f"/deployments/{deployment}/create_flow_run", json={"state": state}).json()["id"]

    def ending(run):
        def final():
            state = prefect.get(f"/flow_runs/{run}").json()["state"]
            return state["type"] in ("COMPLETED", "CANCELLED", "FAILED", "CRASHED") and state

        return project.wait_for(final)["name"]

    def records():
        experiment = mlflow.get_experiment_by_name("counting").experiment_id
        versions = mlflow.search_model_versions("name = 'counting'")
        champion = mlflow.get_model_version_by_alias("counting", "champion")
        return (
            len(mlflow.search_runs([experiment])),
            sorted(int(each.version) for each in versions),
            int(champion.version),
        )

    def weights_of(version):
        folder = mlflow.get_model_version("counting", version).source.removeprefix("file://").replace("%20", " ")
        return Path(folder, "model/model.safetensors").read_bytes()

    def kept(stage):
        return {path.parent.name for path in store.glob(f"{stage}/*/manifest.json")}

    # A scheduled run fires and promotes, and a tick that comes meanwhile is dropped.
    write_texts(project.folder / "texts/a", ["one", "two", "three", "four", "five", "six", "seven"], files=200)
    recipe.write_text(RECIPE)
    assert not project.json("lmkiln schedule counting.yaml --cron '* * * * *'")["applied"]
    uri = project.json("lmkiln up")["mlflow"]["url"]
    mlflow, deployment = MlflowClient(uri, uri), prefect.get("/deployments/name/retrain-lm/counting").json()["id"]
    (project.folder / "notify.py").write_text(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[-1])
    project.shell(f"WEBHOOK_URL={webhook.url} python notify.py")
    first = project.wait_for(lambda: next((run for run in runs() if run["start_time"]), None))
    assert ending(tick()) == "Cancelled"
    assert project.json("lmkiln schedule counting.yaml --cron '0 0 29 2 *' --timezone UTC")["applied"]
    assert (first["auto_scheduled"], ending(first["id"]), records()) == (True, "Promoted", (1, [1], 1))
    project.wait_for(lambda: webhook.texts)
    project.wait_for(lambda: all(run["state"]["type"] in ("COMPLETED", "CANCELLED") for run in runs()))

    # The schedule outlives a restart. Of three missed ticks one runs, and finds nothing changed.
    (worker := project.service("worker")).terminate()
    project.wait_for(lambda: project.json("lmkiln status")["worker"]["state"] == "down" or not worker.is_running())
    missed = [tick(scheduled_time=f"2020-01-0{day}T03:00:00Z") for day in (1, 2, 3)]
    project.shell("lmkiln down && lmkiln up")
    assert sorted(map(ending, missed)) == ["Cancelled", "Cancelled", "Unchanged"]
    assert (records(), hub.requests) == ((1, [1], 1), [])

    # Adding publish.repo publishes without training again.
    recipe.write_text(RECIPE + PUBLISHING)
    assert (ending(tick()), records()) == ("Unchanged", (1, [1], 1))
    assert hub.files(REPO)["model.safetensors"] == weights_of(1)
    schedules = {entry["name"]: entry for entry in project.json("lmkiln status")["prefect"]["schedules"]}
    assert (schedules["coco"]["active"], schedules["counting"]["last_run"]["state"]) == (False, "Unchanged")
    assert schedules["counting"]["next_run"].endswith("-02-29T00:00:00+00:00")

    # New data promotes. The old shards are not tokenized again, and the old run's weights leave the store.
    shards, trained = kept("tokenize-shard"), kept("train")
    write_texts(project.folder / "texts/b", ["red", "orange", "yellow", "green", "blue", "violet"], files=1)
    assert (ending(tick()), records()) == ("Held", (1, [1], 1))
    shutil.rmtree(project.folder / "texts/b")
    write_texts(project.folder / "texts/b", ["seven", "six", "five", "four", "three", "two", "one"], files=1, count=35)
    assert (ending(tick()), records()) == ("Promoted", (2, [1, 2], 2))
    assert hub.files(REPO)["model.safetensors"] == weights_of(2) != weights_of(1)
    assert hub.files(REPO)["tokenizer.json"] == hub.files(REPO, "v1")["tokenizer.json"]
    assert len(kept("tokenize-shard") - shards) == 1 < len(shards)
    assert (len(kept("train")), kept("train") & trained) == (1, set())

    # A spoiled recipe is rejected, and the Hub stays as it was.
    head = hub.head(REPO)
    recipe.write_text(RECIPE + "  lr: 1.0e-7\n" + PUBLISHING)
    assert (ending(tick()), records(), hub.head(REPO)) == ("Rejected", (3, [1, 2, 3], 2), head)
    assert mlflow.get_model_version("counting", "3").tags["lmkiln.verdict"].startswith("Worse than version 2: ")

    # A rollback reaches the Hub, and the recipe that made version 2 does not bring it back.
    assert project.json("lmkiln promote counting 1")["rolled_back"] == [2]
    assert hub.files(REPO)["model.safetensors"] == weights_of(1)
    recipe.write_text(RECIPE.replace("keep_rejected: 1", "keep_rejected: 0") + PUBLISHING)
    done = project.shell("PYTHONPROFILEIMPORTTIME=1 lmkiln retrain counting.yaml")
    assert done.stdout.startswith("Unchanged: this data and this recipe were judged as version 2. The champion is")
    assert not re.search(r"\| +(torch|transformers|datasets)$", done.stderr, re.MULTILINE)
    assert (records(), hub.files(REPO)["model.safetensors"]) == ((3, [1, 2], 1), weights_of(1))

    # The documented automation has told of each verdict, and tells of a failure.
    recipe.write_text(RECIPE.replace("texts", "gone"))
    assert ending(tick()) == "Failed"
    project.wait_for(lambda: len(webhook.texts) >= 6)
    assert [text.split()[0].removeprefix("lmkiln.") for text in webhook.texts] == [
        "model.promoted",
        "model.held",
        "model.promoted",
        "model.rejected",
        "model.promoted",
        "run.failed",
    ]
    assert "counting\nWorse than version 2" in webhook.texts[3]
    assert "counting\nPromoted by hand." in webhook.texts[4]
