"""Flows that run in the caller's process, against a real server."""

import asyncio
import gc
import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from prefect import flow
from prefect.runtime import flow_run

import lmkiln
from lmkiln.orchestration.foreground import run_here
from lmkiln.orchestration.prefect_server import prefect_client
from lmkiln.orchestration.reporting import reported
from lmkiln.runtime.addresses import prefect_api
from lmkiln.tasks.stage_task import FlowRun

pytestmark = pytest.mark.long
DONE = SimpleNamespace(cached=False)


@pytest.fixture(scope="module", autouse=True)
def home(home_with_server):
    return home_with_server


@pytest.fixture
def server():
    with prefect_client() as client:
        yield client


def run(body):
    return run_here(flow(name="probe", persist_result=False)(reported(lambda: body())), prefect_api(), {})


def latest_run(server):
    return server.post("/flow_runs/filter", json={"sort": "START_TIME_DESC", "limit": 1}).json()[0]


def of_run(server, kind, run_id):
    only = {"any_": [run_id]}
    query = {"logs": {"flow_run_id": only}} if kind == "logs" else {"flow_runs": {"id": only}}
    return server.post(f"/{kind}/filter", json=query).json()


def test_in_a_notebook_a_run_warns_of_nothing_and_shows_its_name_logs_and_summary(server, tmp_path):
    (text := tmp_path / "a.txt").write_text("\n".join(f"line {number} of some text" for number in range(400)))

    async def cell():
        return lmkiln.prepare("text", {"name": "notes", "tokenizer.vocab_size": 300, "data.source": text})

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = asyncio.run(cell())
        gc.collect()
    assert [str(each.message) for each in caught if each.category is RuntimeWarning] == []
    shown = latest_run(server)
    assert shown["name"].startswith("notes: tokenizer.vocab_size=300, data.source=/")
    said = {line["message"].split()[0]: line["task_run_id"] for line in of_run(server, "logs", shown["id"])}
    tasks = {task["name"].rpartition("-")[0]: task["id"] for task in of_run(server, "task_runs", shown["id"])}
    assert len(tasks) == 4
    assert tasks.items() <= said.items()
    (summary,) = (each["data"] for each in of_run(server, "artifacts", shown["id"]) if each["key"] == "summary")
    assert f"{result['data']['train_tokens']:,} tokens to train on" in summary
    assert "| tokenize | built |" in summary


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_run_that_was_deleted_a_moment_ago_starts_no_further_task(server, in_thread):
    promoted = []

    def body():
        run_id = flow_run.id
        FlowRun().run_task("evaluate", lambda: server.delete(f"/flow_runs/{run_id}") and DONE, ())
        FlowRun().run_task("register", lambda: promoted.append(1) or DONE, ())

    with pytest.raises(lmkiln.KilnError, match="deleted in Prefect"), ThreadPoolExecutor(1) as thread:
        thread.submit(run, body).result() if in_thread else run(body)
    assert promoted == []


def test_ctrl_c_in_a_sweeps_trial_cancels_every_level_and_logs_no_error(server):
    ids = []

    def stop():
        raise KeyboardInterrupt

    def trial():
        ids.append(flow_run.id)
        FlowRun().run_task("train", stop, ())

    with pytest.raises(KeyboardInterrupt):
        run(lambda: ids.append(flow_run.id) or FlowRun().run_trial("a=[/b]", {}, trial))
    assert [server.get(f"/flow_runs/{each}").json()["state_type"] for each in ids] == ["CANCELLED"] * 2
    assert server.get(f"/flow_runs/{ids[1]}").json()["name"] == "a=(/b)"
    lines = [line for each in ids for line in of_run(server, "logs", each)]
    assert lines
    assert [line["message"] for line in lines if line["level"] > logging.INFO] == []


def test_a_checkpoint_of_a_model_that_is_not_training_is_refused():
    with pytest.raises(lmkiln.KilnError, match="No model named notes is training"):
        lmkiln.checkpoint("notes")
