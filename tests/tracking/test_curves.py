import re
import threading
import time
from pathlib import Path

import pytest
from mlflow import MlflowClient

from lmkiln.runtime.addresses import free_port, mlflow_ui, move_mlflow
from lmkiln.runtime.errors import KilnError
from lmkiln.tracking import curves
from lmkiln.tracking.claims import Claim
from lmkiln.tracking.client import connection
from lmkiln.tracking.results import log_start
from lmkiln.tracking.runs import RunDescription
from lmkiln.tracking.server import MLFLOW, start_mlflow


def point(step):
    return {"kind": "point", "step": step, "values": {"loss": 1 / step, "lr": 0.1}}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def run_id(client, name, monkeypatch):
    monkeypatch.setattr(curves, "FEWEST_SECONDS_BETWEEN", 0.05)
    monkeypatch.setattr(curves, "MOST_SECONDS_BETWEEN", 0.2)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    return Claim(name, "key").start(client, RunDescription()).info.run_id


def steps(client, run_id):
    return sorted(point.step for point in client.get_metric_history(run_id, "loss"))


def test_a_history_told_twice_is_kept_once_also_past_the_size_of_one_request(client, run_id):
    for last in (300, 900):
        with curves.sending_curves(run_id) as listen:
            for step in range(1, last + 1):
                listen(point(step))
    assert steps(client, run_id) == list(range(1, 901))


def test_the_review_shows_the_loss_and_the_latest_samples_while_it_trains(client, name, run_id, monkeypatch):
    def page():
        return Path(client.download_artifacts(run_id, "review.html")).read_text()

    monkeypatch.setattr(curves, "SECONDS_BETWEEN_PLOTS", 0.1)
    log_start(Claim(name, "key"), RunDescription())
    with curves.sending_curves(run_id) as listen:
        for step in (1, 2):
            listen({"kind": "samples", "step": step, "texts": [f"</div> number {step}"]})
            listen(point(step))
            wait_for(lambda: f"As of step {step}." in page())  # noqa: B023
    assert re.findall("<img|&lt;/div&gt; number .", page()) == ["<img", "&lt;/div&gt; number 2"]


def test_a_resumed_run_continues_its_system_metrics(client, run_id, monkeypatch):
    def readings():
        return sorted(each.step for each in client.get_metric_history(run_id, "system/cpu_utilization_percentage"))

    monkeypatch.setattr(curves, "SECONDS_BETWEEN_READINGS", 0.05)
    for _ in range(2):
        wanted = len(readings()) + 2
        with curves.sending_curves(run_id):
            wait_for(lambda: len(readings()) >= wanted)  # noqa: B023
        wait_for(lambda: not any("monitor_system" in thread.name for thread in threading.enumerate()))
    assert readings() == list(range(len(readings())))


def test_training_does_not_wait_for_the_system_monitor(run_id, monkeypatch):
    stuck, may_go, has_gone = threading.Event(), threading.Event(), threading.Event()
    monkeypatch.setattr(MlflowClient, "get_run", lambda *_: (stuck.set(), may_go.wait(60), has_gone.set(), 1 / 0))
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    with curves.sending_curves(run_id):
        assert stuck.wait(60)
    assert not has_gone.is_set()
    may_go.set()
    wait_for(lambda: not any("monitor_system" in thread.name for thread in threading.enumerate()))


def test_a_server_that_goes_away_costs_no_point(client, run_id, tmp_path, monkeypatch, caplog):
    move_mlflow(free_port())
    try:
        with curves.sending_curves(run_id) as listen:
            listen(point(1))
            wait_for(lambda: steps(client, run_id) == [1])
            with monkeypatch.context() as patch:
                # Like a team's server, which has no database at hand.
                patch.setattr("lmkiln.tracking.client.tracking_uri", mlflow_ui)
                listen(point(2))
                wait_for(lambda: "its points are kept" in caplog.text)
                listen(point(3))
                start_mlflow(tmp_path)
                wait_for(lambda: steps(client, run_id) == [1, 2, 3])
            MLFLOW.stop()
            listen(point(4))
    finally:
        MLFLOW.stop()
    assert steps(client, run_id) == [1, 2, 3, 4]
    assert "Retrying" not in caplog.text


def test_the_end_does_not_wait_for_a_try_that_is_backing_off(client, run_id, monkeypatch):
    stuck, may_go, sent = threading.Event(), threading.Event(), threading.Event()
    log_batch = MlflowClient.log_batch

    def late(*arguments):
        monkeypatch.setattr(MlflowClient, "log_batch", log_batch)
        stuck.set()
        may_go.wait(120)
        log_batch(*arguments)
        sent.set()

    monkeypatch.setattr(MlflowClient, "log_batch", late)
    monkeypatch.setattr(curves, "SECONDS_FOR_A_SEND", 0)
    with curves.sending_curves(run_id) as listen:
        listen(point(1))
        assert stuck.wait(120)
        listen(point(2))
    assert (steps(client, run_id), sent.is_set()) == ([1, 2], False)
    may_go.set()
    assert sent.wait(120)
    assert steps(client, run_id) == [1, 2]


def test_a_server_that_stays_away_is_named_without_its_password(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{(port := free_port())}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(KilnError) as caught, connection() as client:
        client.get_experiment_by_name("any")
    assert str(caught.value).startswith(f"MLflow at http://127.0.0.1:{port} failed: Connection refused.")
