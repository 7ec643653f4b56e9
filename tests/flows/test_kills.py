"""`kill -9` at random moments of every stage, each time followed by the same command.

KILLS=200 in the environment makes a longer run, whose report `-s` shows. SEED picks other moments.
"""

import hashlib
import json
import os
import random
import re
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler

import psutil
import pyarrow.csv
import pytest
from mlflow import MlflowClient

from lmkiln.pipeline.summary import STAGES
from lmkiln.sources.synthetic import synthetic_captions
from tests.hub_stand_in import hub_stand_in, serving

pytestmark = pytest.mark.long
LEAST_KILLS = int(os.environ.get("KILLS", 1))
KILLS_OF_A_STAGE = 2 if "KILLS" in os.environ else 1
STEPS = 40
PASSWORD, SIGNATURE = "made-up-password", "made-up-signature"
RECIPE = {"model": {"config": {"hidden_size": 32}}, "train": {"steps": STEPS, "batch_size": 8, "checkpoint_every": 4}}


class Chain:
    """One command, with a store, a model name and a repo of its own, that is repeated until it finishes."""

    def __init__(self, project, name):
        self.project, self.name = project, name
        self.store, self.log = project.folder / ".lmkiln" / name, project.folder / ".lmkiln" / f"{name}.log"
        overrides = f'name={name} publish.repo=me/{name} "data.source=$SOURCES"'
        self.command = f"env LMKILN_STORE=.lmkiln/{name} lmkiln train demo small.yaml {overrides}"

    def moments(self):
        """Starts it, and gives again and again the process, its stage, and that stage's seconds and writes so far."""
        flow, stage, files = self.project.start(self.command, self.log), None, None
        while flow.poll() is None:
            ended = re.findall(r"^([\w-]+) +(?:built|cached) ", self.log.read_text(), re.MULTILINE)
            if stage != (stage := min(len(ended), len(STAGES) - 1)):
                started, writes = time.monotonic(), 0
            now = [(folder, names) for folder, _, names in os.walk(self.store)]
            writes, files = writes + (files not in (None, now)), now
            yield flow, stage, {"seconds": time.monotonic() - started, "writes": writes}
            time.sleep(0.02)
        assert flow.returncode == 0, self.log.read_text()

    def finish(self):
        """Gives how long each stage was."""
        return {stage: reached for _, stage, reached in self.moments()}

    def kill_at(self, wanted, measure, amount, whole_machine):
        """Gives the stage in which the blow fell, which is a later one if that stage was over sooner."""
        for flow, stage, reached in self.moments():
            if (stage, reached[measure]) >= (wanted, amount):
                with suppress(psutil.NoSuchProcess):
                    for process in [*(flow.children(recursive=True) if whole_machine else []), flow]:
                        process.kill()
                assert flow.wait() in (0, -9), self.log.read_text()
                return STAGES[stage] if flow.returncode else None
        return None

    def artifacts(self):
        found = {}
        for manifest in self.store.glob("*/*/manifest.json"):
            folder = manifest.parent / json.loads(manifest.read_text())["folder"]
            for file in filter(os.path.isfile, folder.rglob("*")):
                name = f"{manifest.parent.relative_to(self.store)}/{file.relative_to(folder)}"
                found[name] = hashlib.sha256(file.read_bytes()).hexdigest()
        return found


@pytest.fixture(scope="module")
def hub(project, tmp_path_factory):
    served, table = tmp_path_factory.mktemp("served"), synthetic_captions()
    for part in range(3):
        pyarrow.csv.write_csv(table.slice(500 * part, 500), served / f"{part}.csv")
    files = type("Files", (SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    with serving(partial(files, directory=served)) as web, hub_stand_in(tmp_path_factory.mktemp("hf")) as hub:
        url = web.url.replace("://", f"://me:{PASSWORD}@")
        sources = json.dumps([f"{url}/{part}.csv?signature={SIGNATURE}" for part in range(3)])
        (project.folder / "small.yaml").write_text(json.dumps(RECIPE | {"data": {"dedup": "exact"}}))
        project.environment |= hub.environment | {"OMP_NUM_THREADS": "1", "SOURCES": sources}
        yield hub


def test_killed_in_every_stage_the_same_command_ends_with_an_undisturbed_runs_bytes(project, hub, prefect):
    address = project.json("lmkiln up")["mlflow"]["url"]
    mlflow, dice, fallen = MlflowClient(address, address), random.Random(os.environ.get("SEED", "0")), Counter()
    calm = Chain(project, "calm")
    lengths, expected = calm.finish(), calm.artifacts()
    assert any(name.endswith("model.safetensors") for name in expected)
    while fallen.total() < LEAST_KILLS:
        chain = Chain(project, f"killed-{fallen.total()}")
        for stage in sorted([*range(len(STAGES))] * KILLS_OF_A_STAGE):
            # Most of a stage's seconds go to imports, and most of its dangers lie just after a write.
            length = lengths.get(stage, {"seconds": 0, "writes": 0})
            measure = dice.choice(["seconds", "writes"]) if length["writes"] else "seconds"
            if hit := chain.kill_at(stage, measure, dice.uniform(0, length[measure]), dice.random() < 0.5):
                fallen[hit] += 1
        chain.finish()
        assert chain.artifacts() == expected
        (run,) = mlflow.search_runs([mlflow.get_experiment_by_name(chain.name).experiment_id])
        assert run.info.status == "FINISHED"
        curve = mlflow.get_metric_history(run.info.run_id, "loss")
        assert sorted(point.step for point in curve) == [*range(1, STEPS + 1)]
        (version,) = mlflow.search_model_versions(f"name = '{chain.name}'")
        assert mlflow.get_model_version_by_alias(chain.name, "champion").version == version.version
        repo = f"me/{chain.name}"
        assert hub.files(repo, "v1")["model.safetensors"] == hub.files("me/calm")["model.safetensors"]
        assert len(hub.messages[repo]) == 1
        print(f"{fallen.total()} kills, all bytes equal: {dict(fallen)}", flush=True)
    under_way = {"flow_runs": {"state": {"type": {"any_": ["PENDING", "RUNNING"]}}}}
    project.wait_for(lambda: prefect.post("/flow_runs/count", json=under_way).json() == 0, seconds=60)


def test_those_runs_left_no_secret_in_a_log_database_manifest_or_card(project, hub):
    assert project.files_that_hold("127.0.0.1")
    for secret in (PASSWORD, SIGNATURE, hub.token):
        assert project.files_that_hold(secret) == []
        assert not [name for name, data in hub.files("me/calm").items() if secret.encode() in data]
