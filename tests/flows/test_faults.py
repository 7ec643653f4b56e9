"""One training that never finishes meets each fault in turn, and each time the next run must take it up."""

import json
import os
import signal
from datetime import UTC, datetime

import httpx
import psutil
import pytest

from tests.flows.test_review import browser_page
from tests.processes import is_alive

pytestmark = pytest.mark.long
RECIPE = {"name": "endless", "model": {"config": {"hidden_size": 32}}, "train": {"steps": 10**6, "batch_size": 4}}
# So that each checkpoint is one that a fault caused.
RECIPE["train"] |= {"checkpoint_every": 10**6, "compile": False, "evaluate_every": 20}
RECIPES = ["demo", "endless.yaml"]


class Run:
    """A run that has made new steps, and all its processes."""

    def __init__(self, project, prefect, mlflow, foreground=None):
        self.project, self.prefect, self.mlflow = project, prefect, mlflow
        self.log, self.checkpoints_before = project.folder / "run.log", self.checkpoints()
        runs_before, worker = self.run_ids(), project.service("worker")
        if foreground is None:
            deployment = prefect.get("/deployments/name/train-lm/demo").json()["id"]
            prefect.post(f"/deployments/{deployment}/create_flow_run", json={"parameters": {"recipe": RECIPES}})
            self.flow = project.wait_for(worker.children)[0]
        else:
            self.flow = project.start(f"lmkiln train {' '.join(RECIPES)} {foreground}", self.log)
        (self.id,) = project.wait_for(lambda: self.run_ids() - runs_before)
        self.wait_until(lambda: "held-out loss" in self.said())
        assert ("Resuming from the checkpoint" in self.said()) == bool(self.checkpoints_before)
        self.family = [self.flow, *self.flow.children(recursive=True)]
        assert self.states() == ("RUNNING", {"COMPLETED", "RUNNING"}, "RUNNING")

    def run_ids(self):
        return {run["id"] for run in self.prefect.post("/flow_runs/filter").json()}

    def said(self):
        return self.prefect.post(
            "/logs/filter", json={"logs": {"flow_run_id": {"any_": [self.id]}}, "sort": "TIMESTAMP_ASC"}
        ).text

    def tracked(self):
        found = self.mlflow.get("/experiments/get-by-name", params={"experiment_name": "endless"}).json()
        asking = {"experiment_ids": [found["experiment"]["experiment_id"]]}
        (run,) = self.mlflow.post("/runs/search", json=asking).json()["runs"]
        return run

    def steps_tracked(self):
        asking = {"run_id": self.tracked()["info"]["run_id"], "metric_key": "loss", "max_results": 25000}
        return len(self.mlflow.get("/metrics/get-history", params=asking).json().get("metrics", []))

    def wait_until(self, condition):
        self.project.wait_for(lambda: condition() or not is_alive(self.flow))
        assert is_alive(self.flow), self.said()

    def checkpoints(self):
        return set(self.project.folder.glob(".lmkiln/store/checkpoint*/*/manifest.json"))

    def has_saved(self):
        return bool(self.checkpoints() - self.checkpoints_before)

    def states(self):
        tasks = self.prefect.post("/task_runs/filter", json={"flow_runs": {"id": {"any_": [self.id]}}}).json()
        flow = self.prefect.get(f"/flow_runs/{self.id}").json()
        return flow["state_type"], {task["state_type"] for task in tasks}, self.tracked()["info"]["status"]

    def cancel(self):
        self.prefect.post(f"/flow_runs/{self.id}/set_state", json={"state": {"type": "CANCELLING"}})

    def state(self):
        return self.prefect.get(f"/flow_runs/{self.id}").json()["state_name"]

    def is_paused_and_saved(self):
        training = [process for process in self.family[1:] if is_alive(process)]
        return not training and self.has_saved() and self.states() == ("PAUSED", {"COMPLETED", "CANCELLED"}, "KILLED")

    def goes_on(self):
        """From the checkpoint that the pause made."""
        self.checkpoints_before, newest = self.checkpoints(), max(self.checkpoints()).parent.name
        resuming = f"Resuming from the checkpoint of step {int(newest.rpartition('-')[2]):,}"
        self.project.wait_for(lambda: "held-out loss" in self.said().partition(resuming)[2])
        assert (self.state(), self.states()[2]) == ("Running", "RUNNING")

    def failures_announced(self):
        wanted = {"event": {"name": ["lmkiln.run.failed"]}, "resource": {"id": [f"prefect.flow-run.{self.id}"]}}
        return self.prefect.post("/events/filter", json={"filter": wanted}).json()["total"]

    def ends_as(self, in_prefect, in_mlflow):
        self.project.wait_for(lambda: not any(map(is_alive, self.family)), seconds=30)
        self.project.wait_for(lambda: self.states()[0] == in_prefect and "RUNNING" not in self.states()[1], seconds=60)
        assert self.states()[2] == in_mlflow
        assert not list(self.project.folder.glob(".lmkiln/services/runs/*"))
        self.project.wait_for(lambda: self.failures_announced() == (in_prefect != "CANCELLED"), seconds=60)


@pytest.fixture(scope="module")
def start(project, prefect):
    (project.folder / "endless.yaml").write_text(json.dumps(RECIPE))
    # With one slot, a run that kept its own would block the next.
    deployments = project.folder / "prefect.yaml"
    deployments.write_text(deployments.read_text().replace("name: demo\n", "name: demo\n    concurrency_limit: 1\n"))
    project.environment["OMP_NUM_THREADS"] = "1"
    address = project.json("lmkiln up")["mlflow"]["url"]
    assert prefect.get("/deployments/name/train-lm/demo").json()["global_concurrency_limit"]["limit"] == 1
    with httpx.Client(base_url=f"{address}/api/2.0/mlflow", trust_env=False, timeout=60) as mlflow:
        yield lambda foreground=None: Run(project, prefect, mlflow, foreground)


@pytest.fixture(autouse=True)
def no_run_outlives_its_test(project):
    """It would train for days."""
    yield
    for flow in psutil.Process().children():
        if flow in project.processes():
            flow.kill()


def test_a_run_outlasts_both_servers_and_saves_when_it_is_cancelled(project, start):
    run = start()
    for server in [project.service("prefect"), project.service("mlflow")]:
        server.kill()
        project.wait_for(lambda server=server: not is_alive(server))
    project.shell("lmkiln up")
    points = run.steps_tracked()
    run.wait_until(lambda: run.steps_tracked() > points)
    assert all(map(is_alive, run.family))
    run.cancel()
    run.ends_as("CANCELLED", "KILLED")
    assert run.has_saved()
    assert "Crash" not in run.said()


def test_ctrl_c_saves_and_ends_with_one_calm_line(start):
    run = start(foreground="")
    os.killpg(run.flow.pid, signal.SIGINT)
    run.ends_as("CANCELLED", "KILLED")
    assert run.has_saved()
    assert run.flow.wait() == 130
    assert run.log.read_text().endswith("Stopped. The same command resumes it.\n")


def test_a_run_in_the_foreground_saves_when_asked_and_obeys_cancel(project, start):
    run = start(foreground="")
    (saved,) = project.json("lmkiln checkpoint endless")["checkpoints"]
    assert [path.parent.name for path in run.checkpoints() - run.checkpoints_before] == [saved["key"]]
    run.checkpoints_before, points = run.checkpoints(), run.steps_tracked()
    run.wait_until(lambda: run.steps_tracked() > points)
    assert not run.has_saved()
    run.cancel()
    run.ends_as("CANCELLED", "KILLED")
    assert run.has_saved()
    assert "Crash" not in run.said()


def test_the_buttons_pause_resume_and_cancel_a_run_in_the_foreground(project, prefect, start):
    run = start(foreground="")
    with browser_page() as page:

        def press(action):
            page.goto(str(prefect.base_url.join(f"/runs/flow-run/{run.id}")))
            page.get_by_role("button", name="Open menu").first.click()
            page.get_by_role("menuitem", name=action).click()
            with page.expect_response(lambda reply: reply.url.endswith(("set_state", "resume"))):
                page.get_by_role("button", name=action if action == "Resume" else f"{action} Flow Run").click()
            page.goto("about:blank")

        press("Pause")
        run.wait_until(run.is_paused_and_saved)
        press("Resume")
        run.goes_on()
        press("Cancel")
    run.ends_as("CANCELLED", "KILLED")
    assert run.has_saved()
    assert "Crash" not in run.said()


def test_the_worker_resumes_a_run_when_its_pause_runs_out_and_deleting_stops_it(project, prefect, start):
    run = start()
    # As the UI sends it.
    details = {"pause_reschedule": True, "pause_timeout": datetime.now(UTC).isoformat()}
    paused = {"type": "PAUSED", "name": "Suspended", "state_details": details}
    prefect.post(f"/flow_runs/{run.id}/set_state", json={"state": paused, "force": True})
    project.wait_for(lambda: not any(map(is_alive, run.family)))
    assert run.has_saved()
    run.goes_on()
    assert "Crash" not in run.said()
    prefect.delete(f"/flow_runs/{run.id}")
    project.wait_for(lambda: not project.service("worker").children(), seconds=60)
    assert run.has_saved()
    assert "Traceback" not in (project.folder / ".lmkiln/services/worker.log").read_text().rpartition("Resuming")[2]


def test_a_killed_flow_takes_its_training_along(start):
    run = start()
    run.flow.kill()
    run.ends_as("CRASHED", "KILLED")


def test_one_killed_rank_ends_the_other_and_is_named(start):
    run = start(foreground="train.processes=2")
    next(process for process in run.family if process.environ().get("RANK") == "1").kill()
    run.ends_as("FAILED", "FAILED")
    assert run.log.read_text().endswith("Rank 1 of the training was killed. The same command resumes it.\n")


def test_a_killed_worker_takes_its_run_along_which_saves_first(project, start):
    run = start()
    project.service("worker").kill()
    run.ends_as("CRASHED", "KILLED")
    assert run.has_saved()


def test_up_closes_what_a_lost_machine_left_open(project, prefect, start):
    deployment = prefect.get("/deployments/name/train-lm/demo").json()
    taken = prefect.post(f"/deployments/{deployment['id']}/create_flow_run", json={"state": {"type": "PENDING"}})
    running = prefect.post("/flow_runs/", json={"flow_id": deployment["flow_id"], "state": {"type": "RUNNING"}})
    (project.folder / ".lmkiln/services/runs" / running.json()["id"]).touch()
    project.shell("lmkiln up")
    assert {prefect.get(f"/flow_runs/{run.json()['id']}").json()["state_type"] for run in (taken, running)} == {
        "CRASHED"
    }


def test_down_lets_a_run_save_and_leaves_nothing(project, start):
    run = start()
    project.shell("lmkiln down")
    assert run.has_saved()
    assert project.processes() == []
