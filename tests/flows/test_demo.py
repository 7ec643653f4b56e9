"""One newcomer's walk, with a real server, worker and MLflow. The tests run in order and share it."""

import asyncio
import json
import re
import shutil
import socket
from functools import partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from mlflow import MlflowClient
from playwright.sync_api import expect
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from lmkiln.runtime.addresses import free_port
from tests.flows.test_review import browser_page
from tests.hub_stand_in import serving

STAGES = ["download", "preprocess", "train-tokenizer", "tokenize", "train", "evaluate", "register"]
CAN_TRACE = bool(shutil.which("strace", path="/usr/bin:/bin"))


@pytest.fixture(scope="module")
def demo(project):
    shutil.rmtree(project.folder / ".lmkiln/prefect")
    # The environment that runs these tests stands in for a new one.
    tracing = "strace -f --seccomp-bpf -e trace=bind,connect,sendto,sendmsg,sendmmsg -s 0 -o calls " * CAN_TRACE
    done = project.shell(f"{tracing}make --assume-old=.venv/.installed demo", activated=False)
    return done.stdout, project.processes()


@pytest.fixture(scope="module")
def pasted(project, demo):
    return project.shell(demo[0].partition("Paste these next:")[2], check=False, activated=False)


@pytest.fixture(scope="module")
def services(project, pasted):
    return project.json("lmkiln status")


@pytest.fixture(scope="module")
def mlflow_run(demo, services):
    client = MlflowClient(services["mlflow"]["url"], services["mlflow"]["url"])
    return client, client.get_run(re.search(r"/runs/(\w+)", demo[0])[1])


def from_prefect(services, flow_run_id):
    async def ask():
        async with PrefectClient(f"{services['prefect']['url']}/api") as client:
            only = FlowRunFilter.model_validate({"id": {"any_": [flow_run_id]}})
            return await client.read_task_runs(flow_run_filter=only), await client.read_artifacts(flow_run_filter=only)

    return asyncio.run(ask())


def test_the_demo_prints_samples_that_obey_and_leaves_no_process(demo):
    output, left_running = demo
    obeying, drawn = map(int, re.search(r"(\d+) of (\d+) samples obey", output).groups())
    assert obeying >= 0.9 * drawn > 0
    assert re.search(r"sim=low aes=low iqa=low: A (blurry|grainy) photo of a (dull|shabby) \w+\n", output)
    assert float(re.search(r"Held-out loss ([\d.]+)", output)[1]) < 1
    assert "synthetic" in output
    assert left_running == []


@pytest.mark.skipif(not CAN_TRACE, reason="needs strace")
def test_the_demo_listens_and_connects_on_loopback_only_and_looks_up_no_name(project, demo, prefect):
    addresses = set(re.findall(r'sin6?_port=htons\((\d+)\).*?"([^"]+)"', (project.folder / "calls").read_text()))
    assert (str(prefect.base_url.port), "127.0.0.1") in addresses
    assert {(port, host) for port, host in addresses if host not in ("127.0.0.1", "::1") or port == "53"} == set()


def test_the_pasted_lines_reach_coco_which_shows_the_cause_and_both_ways_out(pasted, services):
    assert {service["state"] for service in services.values()} == {"up"}
    assert f"This run in MLflow: {services['mlflow']['url']}/#/experiments/" in pasted.stdout
    assert pasted.returncode == 1
    assert "HF_ENDPOINT" in pasted.stdout
    assert """--watch -p overrides='{"data.source": "/path/to/data.pt"}'""" in pasted.stdout
    synthetic = re.search(r"prefect deployment run .*builtin://captions.*", pasted.stdout)[0].strip()
    assert synthetic in (Path(__file__).parents[2] / "README.md").read_text()
    assert "Traceback" not in pasted.stdout + pasted.stderr


def test_mlflow_holds_the_run(project, mlflow_run):
    client, run = mlflow_run
    assert run.info.status == "FINISHED"
    assert (run.data.params["data.source"], run.data.params["plan.steps"]) == ("builtin://captions", "200")
    assert run.data.tags["mlflow.source.git.commit"] == project.shell("git rev-parse HEAD").stdout.strip()
    assert {"checksum.data", "checksum.tokenizer", "version.torch", "version.lmkiln"} <= run.data.tags.keys()
    curves = {name: client.get_metric_history(run.info.run_id, name) for name in ("loss", "lr", "tokens_per_second")}
    steps = {name: sorted(point.step for point in points) for name, points in curves.items()}
    assert steps["loss"] == steps["lr"] == list(range(1, 201))
    assert len(steps["tokens_per_second"]) == len(set(steps["tokens_per_second"])) >= 20
    assert 0 < run.data.metrics["holdout_bits_per_byte"] < run.data.metrics["holdout_loss"] < 1
    assert {"recipe.yaml", "data_report.md", "samples.txt"} <= {
        file.path for file in client.list_artifacts(run.info.run_id)
    }
    samples = json.loads(Path(client.download_artifacts(run.info.run_id, "samples.json")).read_text())
    assert len({tuple(sample["conditions"].values()) for sample in samples}) == 27
    assert client.get_model_version_by_alias("demo", "champion").run_id == run.info.run_id


def test_the_two_runs_link_to_each_other_and_prefect_has_the_graph(services, mlflow_run):
    _, run = mlflow_run
    page, _, flow_run_id = run.data.tags["prefect.flow_run_url"].rpartition("/")
    assert page == f"{services['prefect']['url']}/runs/flow-run"
    tasks, artifacts = from_prefect(services, flow_run_id)
    assert any(artifact.key == "mlflow-run" and run.info.run_id in artifact.data for artifact in artifacts)
    by_name = {task.name.rpartition("-")[0]: task for task in tasks}
    assert {name: task.state.name for name, task in by_name.items()} == dict.fromkeys(STAGES, "Completed")
    assert by_name["tokenize"].id in {
        parent.id for parents in by_name["train"].task_inputs.values() for parent in parents
    }


def test_a_repeated_deployment_run_is_cached_throughout(project, services):
    output = project.shell("prefect deployment run train-lm/demo --watch").stdout
    assert re.findall(r"([\w-]+) +(built|cached) ", output) == [(stage, "cached") for stage in STAGES]
    assert output.count("prefect.task-run.Cached") == len(STAGES)
    assert not re.search("Finished in state|Worker '|deployment step|Beginning flow run", output)


@pytest.mark.long
def test_overrides_typed_into_the_form_reach_the_run_and_the_printed_mlflow_address_lists_it(
    project, services, prefect
):
    deployment = prefect.get("/deployments/name/train-lm/demo").json()["id"]
    for overrides, status in ((None, 201), ("train.steps=1", 409)):
        asking = {"parameters": {"overrides": overrides}, "state": {"type": "CANCELLED"}}
        assert prefect.post(f"/deployments/{deployment}/create_flow_run", json=asking).status_code == status
    with browser_page() as page:
        page.goto(f"{services['prefect']['page']}/deployments/deployment/{deployment}/run")
        page.get_by_role("textbox", name="Run Name").fill("mine")
        page.locator(".cm-content").click()
        page.keyboard.press("ControlOrMeta+A")
        page.keyboard.insert_text('{"name": "typed", "train.checkpoint_every": 77}')
        with page.expect_response(re.compile("create_flow_run")) as reply:
            page.get_by_role("button", name="Submit").click()
        run_id = reply.value.json()["id"]
        ended = project.wait_for(lambda: (run := prefect.get(f"/flow_runs/{run_id}").json())["end_time"] and run)
        assert (ended["state_name"], ended["name"]) == ("Completed", "typed: train.checkpoint_every=77 (mine)")

        page.goto(f"{services['prefect']['page']}/runs/flow-run/{run_id}")
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("summary", exact=True).click()
        expect(page.get_by_role("paragraph").filter(has_text="Version 1 was promoted.")).to_be_visible()
        expect(page.get_by_role("row", name="tokenize cached")).to_be_visible()

        page.goto(re.search(r"^mlflow +up +(\S+)", project.shell("lmkiln status").stdout, re.MULTILINE)[1])
        for name in ("demo", "typed"):
            expect(page.get_by_role("link", name=f"{name} v1: from scratch")).to_be_visible()


def test_markup_in_a_users_text_does_not_break_the_watching_terminal(project, services):
    (project.folder / "odd.yaml").write_text('{name: odd, data: {source: a.txt}, train: {"[/b]": 1}}')
    done = project.shell("prefect deployment run train-lm/demo --watch -p recipe=odd.yaml", check=False)
    assert "finished in state 'Failed'" in done.stdout + done.stderr
    assert "there is no key train.[/b]" in done.stdout


def test_the_champion_generates_what_its_conditions_ask(project, services):
    asking = "lmkiln generate demo@champion --condition sim=high --condition iqa=low --count 20 --seed 1 --json"
    texts = [json.loads(line)["text"] for line in project.shell(asking).stdout.splitlines()]
    assert len(texts) == 20
    assert sum(bool(re.fullmatch(r"A (blurry|grainy) photo of a( \w+){6}", text)) for text in texts) >= 18


def test_a_page_from_another_origin_can_neither_start_a_run_nor_read_one(services, prefect, mlflow_run):
    deployment = prefect.get("/deployments/name/train-lm/demo").json()["id"]
    runs_before, page = prefect.post("/flow_runs/count").json(), {"Origin": "http://localhost:8000"}
    # With no content type a browser sends this without asking first.
    assert prefect.post(f"/deployments/{deployment}/create_flow_run", content="{}", headers=page).status_code == 403
    assert prefect.post("/flow_runs/count").json() == runs_before
    reading = {"prefect": "api/deployments/name/train-lm/demo"}
    reading["mlflow"] = f"api/2.0/mlflow/runs/get?run_id={mlflow_run[1].info.run_id}"
    for name, path in reading.items():
        url = services[name]["url"]
        visitors = [{"Origin": url}, page, {"Host": f"site.invalid:{urlsplit(url).port}"}]
        answers = [httpx.get(f"{url}/{path}", headers=headers, trust_env=False) for headers in visitors]
        assert [answer.status_code for answer in answers] == [200, 403, 403]
    own = services["prefect"]["url"]
    events = f"{own.replace('http', 'ws')}/api/events/out"
    opening = partial(connect, events, subprotocols=["prefect"], proxy=None)
    with opening(origin=own), pytest.raises(InvalidStatus, match="403"), opening(origin=page["Origin"]):
        pass


def test_each_run_reads_env_anew_and_no_secret_from_it_is_kept(project, services):
    asked = []

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(403)

        do_HEAD = do_GET

    with serving(Refusing) as web:
        for signature in ("old-signature", "rotated-signature"):
            (project.folder / ".env").write_text(f"\ufeffCORPUS={web.url}/{signature}/a.txt?sig={signature}\r\n")
            running = """prefect deployment run train-lm/text --watch -p overrides='{"data.source": "${CORPUS}"}'"""
            output = project.shell(running, check=False).stdout
            assert asked[-1] == f"/{signature}/a.txt?sig={signature}"
            assert "403" in output
            assert signature not in output
            assert project.files_that_hold(signature) == []


def test_up_is_safe_to_repeat_and_down_leaves_no_process_and_no_profile(project, services):
    def recorded():
        return {path.name: path.read_text() for path in (project.folder / ".lmkiln/services").glob("*.pid")}

    before = recorded()
    again = project.shell("HF_TOKEN=hf_another_one lmkiln up --json")
    assert json.loads(again.stdout) == services
    assert "The worker and this shell differ in HF_TOKEN." in again.stderr
    assert "hf_another_one" not in again.stderr
    assert recorded() == before != {}
    assert project.json("lmkiln down") == {"stopped": ["worker", "mlflow", "prefect"]}
    assert project.processes() == []
    assert {service["state"] for service in project.json("lmkiln status").values()} == {"down"}
    assert not [
        *Path(project.environment["HOME"]).glob(".prefect/*.toml"),
        *Path(project.environment["HOME"]).glob("**/*.db"),
    ]


@pytest.mark.parametrize("service", ["prefect", "mlflow"])
def test_a_taken_port_is_named_with_its_option(project, service):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = project.shell(f"lmkiln up --{service}-port {port}", check=False)
    assert done.returncode == 1
    assert f"Port {port}" in done.stderr
    assert f"--{service}-port" in done.stderr
    assert project.processes() == []


def test_the_prefect_command_follows_the_server_to_another_port(project):
    port = free_port()
    assert project.json(f"lmkiln up --prefect-port {port}")["prefect"]["url"].endswith(f":{port}")
    assert "coco-captions" in project.shell("COLUMNS=200 prefect deployment ls").stdout
