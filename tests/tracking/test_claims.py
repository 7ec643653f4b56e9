import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler

import pytest
from mlflow.store.tracking.dbmodels.models import SqlDataset
from sqlalchemy import event
from sqlalchemy.orm import Session

from lmkiln.onboarding.doctor import _external
from lmkiln.runtime.errors import KilnError
from lmkiln.tracking.claims import Claim, close_abandoned_runs, ending_as_the_block_does, holding
from lmkiln.tracking.client import connection
from lmkiln.tracking.history import recent_runs
from lmkiln.tracking.runs import DataSet, RunDescription, runs_of
from tests.hub_stand_in import serving

HOLD = """
import sys
from lmkiln.tracking.claims import Claim, ending_as_the_block_does, holding
claim = Claim(*sys.argv[1:])
with holding(claim), ending_as_the_block_does(claim):
    print(flush=True)
    input()
"""


def holder_process(claim):
    command = [sys.executable, "-c", HOLD, claim.name, claim.key, claim.holder]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


def state(client, name, key="key"):
    run = runs_of(client, name, key)[-1]
    return run.info.status, run.data.tags.get("mlflow.note.content")


def test_failed_killed_and_finished_are_told_apart_in_one_run(client, name, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    seen = []
    for error in (KilnError("No hf_0123456789 here.\nMore."), KeyboardInterrupt()):
        claim = Claim(name, "key")
        with pytest.raises(type(error)), holding(claim), ending_as_the_block_does(claim):
            claim.start(client, RunDescription(tags={} if seen else {"mlflow.note.content": "**Training.**\n\nBody"}))
            assert state(client, name)[0] == "RUNNING"
            raise error
        seen.append(state(client, name))
    assert seen == [
        ("FAILED", "**Failed.** No &#42;&#42;&#42; here.\n\nBody"),
        ("KILLED", "**Killed.** The same command continues it.\n\nBody"),
    ]
    with ending_as_the_block_does(claim := Claim(name, "key")):
        claim.start(client, RunDescription())
    assert [run["status"] for run in recent_runs(name, 0)] == ["finished"]


def test_only_a_run_whose_process_died_is_closed(client, name):
    claims = {key: Claim(name, key) for key in ("dead", "alive", "resumed-elsewhere")}
    processes = {key: holder_process(claim) for key, claim in claims.items()}
    try:
        for claim in (*claims.values(), Claim(name, "resumed-elsewhere"), Claim(name, "elsewhere")):
            claim.start(client, RunDescription())
        for key in ("dead", "resumed-elsewhere"):
            processes[key].kill()
            processes[key].wait()
        close_abandoned_runs()
        states = {key: state(client, name, key)[0] for key in (*claims, "elsewhere")}
        assert states == dict.fromkeys(states, "RUNNING") | {"dead": "KILLED"}
    finally:
        for process in processes.values():
            process.kill()
            process.communicate()
    assert [run["status"] for run in recent_runs(name, 0)].count("killed") == 2


def test_an_end_that_mlflow_missed_reaches_it_later(client, name, monkeypatch):
    claim = Claim(name, "key")
    with monkeypatch.context() as patch, pytest.raises(KilnError, match="Diverged"), ending_as_the_block_does(claim):
        claim.start(client, RunDescription())
        patch.setattr("lmkiln.tracking.client.tracking_uri", lambda: "nowhere://at-all")
        raise KilnError("Diverged.")
    assert state(client, name)[0] == "RUNNING"
    close_abandoned_runs()
    assert state(client, name) == ("FAILED", "**Failed.** Diverged.")


def test_runs_that_start_together_share_one_new_experiment(client, name):
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda key: Claim(name, key).start(client, RunDescription()), "abcd"))
    assert {run.info.experiment_id for run in runs} == {client.get_experiment_by_name(name).experiment_id}


def test_an_unknown_name_is_not_offered_mlflows_default_experiment():
    with pytest.raises(KilnError, match="no runs of Defualt") as error:
        recent_runs("Defualt", 0)
    assert "Default" not in str(error.value)


def test_runs_that_log_the_same_data_sets_at_the_same_moment_all_get_them(client, name):
    sets = [
        DataSet(split_name, [f"/{split_name}.txt"], split_name * 8, {}) for split_name in ("training", "evaluation")
    ]
    rivals, main = list(sets), threading.current_thread()

    def come_between(session, *_):
        """Another run inserts a data set after this one has looked for it."""
        if threading.current_thread() is main and rivals and any(isinstance(row, SqlDataset) for row in session.new):
            description = RunDescription(data_sets=[rivals.pop()])
            with ThreadPoolExecutor(1) as pool:
                pool.submit(Claim(name, f"rival {len(rivals)}").start, client, description).result()

    event.listen(Session, "before_flush", come_between)
    try:
        run = Claim(name, "key").start(client, RunDescription(data_sets=sets))
    finally:
        event.remove(Session, "before_flush", come_between)
    assert not rivals
    assert sorted(each.dataset.name for each in run.inputs.dataset_inputs) == ["evaluation.txt", "training.txt"]


class Mlflow2(BaseHTTPRequestHandler):
    """It knows experiments, and has no route for logged models."""

    def do_GET(self):
        if "logged-models" in self.path:
            return self.send_error(404)
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(b'{"experiment": {"experiment_id": "1", "name": "a", "lifecycle_stage": "active"}}')

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()


@pytest.mark.parametrize(("uri", "cause"), [(None, "older than version 3"), ("databricks://team", "has no aliases")])
def test_a_server_that_could_not_take_the_model_is_refused_at_the_start_and_by_doctor(name, monkeypatch, uri, cause):
    with serving(Mlflow2) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri or server.url)
        with pytest.raises(KilnError, match=cause), connection() as client:
            Claim(name, "key").start(client, RunDescription())
        assert cause in _external("mlflow", uri or server.url).detail
