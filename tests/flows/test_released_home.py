"""A home that the last release wrote opens whole, and its champion is defended."""

import base64
import json
import random
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.long
ROOT, RELEASE = Path(__file__).parents[2], "d1c6f81"
RECIPE = """
name: old
data: {source: texts}
tokenizer: {vocab_size: 400}
model: {depth: 1, context_length: 64, config: {hidden_size: 32, num_attention_heads: 2}}
train: {steps: 60, batch_size: 8}
"""
STOPPED = "lmkiln train old.yaml name=stopped train.steps=400 train.evaluate_every=50"
GENERATE = "lmkiln generate old@champion --seed 1 --count 3"


@pytest.fixture(scope="module")
def written(project, tmp_path_factory):
    """By the release's own code, from git's history."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {RELEASE} in git's history")
    subprocess.run(["tar", "-xC", code := tmp_path_factory.mktemp("release")], input=archive.stdout, check=True)
    for package in ("flows", "tasks", "deployments"):
        shutil.move(code / package, code / "src/lmkiln")
    words, draw = re.findall(r"[a-z]+", (ROOT / "LICENSE").read_text()), random.Random(0)
    lines = (" ".join(words[(start := draw.randrange(len(words))) : start + 9]) + f" {n}" for n in range(1500))
    (project.folder / "texts").mkdir()
    (project.folder / "texts/a.txt").write_text("\n".join(lines))
    (project.folder / "old.yaml").write_text(RECIPE)

    today, project.environment = project.environment, project.environment | {"PYTHONPATH": str(code / "src")}
    assert str(code) in project.shell("python -c 'import lmkiln.flows as flows; print(flows.__file__)'").stdout
    trained, log = project.json("lmkiln retrain old.yaml"), code / "log"
    stopped = project.start(STOPPED, log)
    project.wait_for(lambda: "Step 50:" in log.read_text())
    stopped.send_signal(signal.SIGINT)
    stopped.wait(60)
    found = {"trained": trained, "runs": project.json("lmkiln runs"), "samples": project.shell(GENERATE).stdout}
    project.environment = today
    project.shell("lmkiln up")
    return found


def test_its_runs_are_listed_its_store_verifies_and_its_champion_writes_the_same(project, written):
    assert project.json("lmkiln runs") == written["runs"]
    assert [run["status"] for run in written["runs"]] == ["killed", "finished"]
    project.shell("lmkiln cache verify")
    assert project.shell(GENERATE).stdout == written["samples"] != ""


def test_mlflow_loads_its_champion_in_both_ways(project, written):
    script = (
        "import mlflow; print(mlflow.transformers.load_model(uri := 'models:/old@champion')('the')[0]['generated_text']"
        "[:3], mlflow.pyfunc.load_model(uri).predict(['the'])[0][:3])"
    )
    settings = (
        f"MLFLOW_DISABLE_TELEMETRY=true MLFLOW_TRACKING_URI={written['runs'][0]['mlflow_url'].partition('/#')[0]}"
    )
    assert project.shell(f'{settings} python -c "{script}"').stdout == "the the\n"


def test_its_stopped_run_resumes(project, written):
    done = project.shell(f"{STOPPED} --json")
    assert int(re.search(r"(?i)resum\w+ \D*(\d+)", done.stderr)[1]) >= 50
    assert json.loads(done.stdout)["mlflow_run_id"] == written["runs"][0]["mlflow_run_id"]


@pytest.mark.parametrize("store_is_pruned", [True, False])
def test_its_champion_is_defended(project, written, tmp_path, store_is_pruned):
    noise = project.folder / "texts/noise.txt"
    noise.write_bytes(base64.encodebytes(random.Random(0).randbytes(60_000)))
    store = f"LMKILN_STORE={tmp_path} " * store_is_pruned
    night = project.json(f"{store}lmkiln retrain old.yaml")
    meant = project.json(f"{store}lmkiln train old.yaml train.seed={1 + store_is_pruned}")
    noise.unlink()
    assert (night["outcome"], meant["outcome"], meant["champion_version"]) == ("held", "rejected", 1)
    assert night["verdict"].endswith("is noise: noise.txt.")


def test_the_first_night_runs_and_a_better_model_replaces_its_champion(project, written):
    assert project.json("lmkiln retrain old.yaml")["outcome"] != "unchanged"
    assert project.json("lmkiln retrain old.yaml train.steps=200")["verdict"].startswith("Better than version 1: ")
    project.shell("lmkiln promote old 1")
    first = project.json("lmkiln runs old")[-1]
    assert first | {"override": None} == written["runs"][1] and first["override"].startswith("Promoted by hand")
