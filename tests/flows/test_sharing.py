"""Runs at once on one machine, and machines that share a bucket: real commands, and one real Prefect server."""

import json
import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress

import psutil
import pyarrow.csv
import pytest

from lmkiln.orchestration.prefect_server import server_for_a_run
from lmkiln.runtime.addresses import free_port
from lmkiln.sources.synthetic import synthetic_captions

pytestmark = pytest.mark.long
LMKILN = [sys.executable, "-c", "from lmkiln.cli.app import main; main()"]
TINY = ["model.config.hidden_size=32", "train.steps=8", "train.precision=fp32", "train.device=cpu"]
OTHER = ["train.seed=1", "tokenizer.vocab_size=400"]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Each home is a machine, with an MLflow of its own."""
    folder = tmp_path_factory.mktemp("data")
    pyarrow.csv.write_csv(synthetic_captions().slice(0, 500), folder / "captions.csv")

    def run(home, *overrides):
        command = [*LMKILN, "train", "demo", "data.source=captions.csv", *TINY, *overrides, "--json"]
        environment = os.environ | {"LMKILN_HOME": str(home), "PREFECT_API_URL": api, "OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with server_for_a_run() as address:
        api = address()
        yield run


@pytest.fixture(scope="module")
def at_once(train, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with ThreadPoolExecutor(9) as pool:
        *identical, different = pool.map(lambda overrides: train(home, *overrides), [[]] * 8 + [OTHER])
    return home, identical, different


def count(home, table):
    with closing(sqlite3.connect(home / "mlflow" / "mlflow.db")) as database:
        return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def having(result, status):
    return {name for name, stage in result["stages"].items() if stage["status"] == status}


def listening_addresses():
    addresses = set()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "lmkiln.training" in child.cmdline():
                addresses |= {each.laddr.ip for each in child.net_connections() if each.status == psutil.CONN_LISTEN}
    return addresses


def test_eight_identical_runs_build_each_artifact_once_beside_a_different_one(at_once):
    home, identical, different = at_once
    builders = {
        name: sum(name in having(run, "built") for run in [*identical, different]) for name in different["stages"]
    }
    assert (builders["download"], builders["preprocess"]) == (1, 1)
    assert [builders[name] for name in ("train-tokenizer", "tokenize", "train", "register")] == [2, 2, 2, 2]
    # A second build would have had a folder of another name.
    assert len({(run["model_dir"], run["mlflow_run_id"], json.dumps(run["metrics"])) for run in identical}) == 1
    assert different["model_dir"] != identical[0]["model_dir"]
    assert (count(home, "runs"), count(home, "model_versions")) == (2, 2)


def test_two_hosts_run_one_command_only_one_keeps_records_and_a_third_machine_gets_hits(
    train, at_once, bucket, tmp_path, monkeypatch
):
    monkeypatch.setenv("LMKILN_STORE", f"s3://{bucket.name}/store")
    together = [*OTHER, "train.hosts=2", f"train.first_host=127.0.0.1:{free_port()}", "train.checkpoint_every=3"]
    addresses = set()
    with ThreadPoolExecutor(2) as pool:
        hosts = {home: pool.submit(train, home, *together) for home in (tmp_path / "one", tmp_path / "two")}
        while wait(hosts.values(), timeout=0.2).not_done:
            addresses |= listening_addresses()
    first, second = sorted(hosts, key=lambda home: "mlflow_run_id" not in hosts[home].result())
    led, assisted = hosts[first].result(), hosts[second].result()
    assert addresses == {"127.0.0.1"}
    assert "train" in having(led, "built") & having(assisted, "built")
    assert having(assisted, "skipped") == {"evaluate", "register", "publish"}
    assert (count(first, "runs"), count(first, "model_versions")) == (1, 1)
    assert not (second / "mlflow" / "mlflow.db").exists()
    # That one trained alone, and beside eight others.
    assert led["metrics"]["holdout_loss"] == pytest.approx(at_once[2]["metrics"]["holdout_loss"], rel=1e-3)
    assert not list(bucket.objects.filter(Prefix="store/checkpoint/"))

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{first}/mlflow/mlflow.db")
    third = train(tmp_path / "three", *OTHER)
    assert (having(third, "built"), third["metrics"]) == (set(), led["metrics"])
    assert third["model_dir"].startswith(str(tmp_path / "three"))
