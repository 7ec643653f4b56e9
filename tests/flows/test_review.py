"""A training and a sweep, and what a person then finds behind the links that they print."""

import json
import re
import shutil
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import pytest
from mlflow import MlflowClient
from playwright.sync_api import expect, sync_playwright

from lmkiln.runtime.formatting import printable

TINY = "demo 'model.config={hidden_size: 32}' train.steps=30 train.evaluate_every=10"
SLOW, GOOD, DIVERGING = 0.002, 0.04, 1e30
QUIET_BROWSER = [
    *["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"],
    *["--disable-background-networking", "--disable-component-update"],
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE = 120_000


@pytest.fixture(scope="module")
def first(project):
    project.shell("lmkiln up")
    return project.shell(f"lmkiln train {TINY} train.lr={SLOW}")


@pytest.fixture(scope="module")
def sweep(project, first):
    return project.shell(f"lmkiln sweep {TINY} train.lr={SLOW},{DIVERGING},{GOOD},{SLOW * 2}")


@pytest.fixture(scope="module")
def client(first):
    uri = printed(first.stdout, "MLflow").partition("/#")[0]
    return MlflowClient(uri, uri)


def printed(output, label):
    return re.search(rf"^{label}: +(http\S+)", output, re.MULTILINE)[1]


def run_id(link):
    return re.search(r"/runs/(\w+)", link)[1]


def test_a_sweep_prepares_once_ranks_its_children_and_registers_only_the_best(sweep, client, prefect):
    assert len(re.findall("^tokenize ", sweep.stderr, re.MULTILINE)) == 1
    parent = client.get_run(run_id(printed(sweep.stdout, "Sweep")))
    found = client.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    children = {float(run.data.params["train.lr"]): run for run in found}
    states = {lr: run.info.status for lr, run in children.items()}
    assert states == dict.fromkeys([SLOW, SLOW * 2, GOOD], "FINISHED") | {DIVERGING: "FAILED"}
    assert parent.info.status == "FINISHED"
    assert [line.split()[:3] for line in sweep.stdout.splitlines()[1:4]] == [
        [str(rank), str(lr), f"{children[lr].data.metrics['holdout_bits_per_byte']:.4f}"]
        for rank, lr in enumerate([GOOD, SLOW * 2, SLOW], 1)
    ]
    assert re.search(r"^train.lr=1e\+30 failed: .* not finite", sweep.stdout, re.MULTILINE)
    versions = {version.version: version.run_id for version in client.search_model_versions()}
    assert versions == {"1": children[SLOW].info.run_id, "2": children[GOOD].info.run_id}
    assert client.get_model_version_by_alias("demo", "champion").version == "2"
    only_children = {"parent_flow_run_id": {"any_": [printed(sweep.stderr, "Graph").rpartition("/")[2]]}}
    trials = prefect.post("flow_runs/filter", json={"flow_runs": only_children}).json()
    assert {trial["name"]: trial["state_name"] for trial in trials} == {
        f"train.lr={lr}": "Failed" if lr == DIVERGING else "Completed" for lr in children
    }


def test_runs_lists_the_newest_first_with_score_verdict_and_link(project, sweep, client):
    listed = project.json("lmkiln runs demo")
    assert [(run["run_name"], run["status"], run["outcome"], run["champion"]) for run in listed] == [
        ("demo: train.lr=0.004", "finished", "rank 2 of 4", False),
        ("demo v2: train.lr=0.04", "finished", "promoted", True),
        ("demo: train.lr=1e+30", "failed", None, False),
        ("demo: sweep of train.lr", "finished", "sweep of 4", False),
        ("demo v1: from scratch on captions", "finished", "promoted", False),
    ]
    best = listed[1]
    assert best["mlflow_url"] == printed(sweep.stdout, "MLflow")
    line = project.shell("lmkiln runs demo --limit 2").stdout.splitlines()[-1]
    assert line.split()[-4:] == [f"{best['holdout_bits_per_byte']:.4f}", "promoted,", "champion", best["mlflow_url"]]
    run = client.get_run(best["mlflow_run_id"])
    assert [(data.dataset.name, data.tags[0].value) for data in run.inputs.dataset_inputs] == [("captions", "training")]


def test_mlflow_loads_the_champion_and_it_generates(project, sweep, client):
    script = (
        "import mlflow; champion = mlflow.transformers.load_model('models:/demo@champion');"
        "print(champion('<|startoftext|>Similarity: low, Aesthetic: low, DeQA Quality: low, Query:',"
        "do_sample=False, return_full_text=False)[0]['generated_text'])"
    )
    settings = f"MLFLOW_DISABLE_TELEMETRY=true MLFLOW_TRACKING_URI={client.tracking_uri}"
    assert re.match(r" ?A \w+ photo of a ", project.shell(f'{settings} python -c "{script}"').stdout)


def test_a_run_whose_evaluation_fails_is_failed_although_it_trained(project, first, client):
    script = (
        "from lmkiln.pipeline import training; training.exported_model = lambda *_: 1 / 0;"
        "from lmkiln.cli.app import main; main()"
    )
    assert project.shell(f"python -c '{script}' train {TINY} train.lr={SLOW} name=spoilt", check=False).returncode
    (run,) = client.search_runs([client.get_experiment_by_name("spoilt").experiment_id])
    assert (run.info.status, len(client.get_metric_history(run.info.run_id, "loss"))) == ("FAILED", 30)
    assert run.data.tags["mlflow.note.content"].startswith("**Failed.** division by zero")


@contextmanager
def browser_page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET_BROWSER).new_page()
        page.set_viewport_size({"width": 1400, "height": 1000})
        page.set_default_timeout(PATIENCE)
        expect.set_options(timeout=PATIENCE)
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        # Else MLflow opens its assistant over a quarter of the page.
        page.add_init_script("localStorage.setItem('mlflow.assistant.fab.autoOpenedOnFirstLoad_v1', 'true')")
        yield page


def test_the_printed_links_show_the_graph_the_curves_the_samples_and_the_champion(first, sweep, client, tmp_path):
    with browser_page() as page:
        # The graph is drawn on a canvas, so its nodes and edges are read from what the page was sent.
        with page.expect_response(re.compile("/graph-v2")) as reply:
            page.goto(printed(first.stderr, "Graph"))
        nodes = dict(reply.value.json()["nodes"])
        stage = {key: node["label"].rpartition("-")[0] for key, node in nodes.items()}
        edges = {(stage[key], stage[child["id"]]) for key, node in nodes.items() for child in node["children"]}
        chain = ["download", "preprocess", "train-tokenizer", "tokenize", "train", "evaluate", "register"]
        assert edges >= set(pairwise(chain))
        expect(page.locator("canvas")).to_be_visible()
        page.screenshot(path=tmp_path / "graph.png")

        page.goto(link := printed(sweep.stdout, "MLflow"))
        expect(page.get_by_role("tab", name="Model metrics")).to_have_attribute("aria-selected", "true")
        chart = page.locator("[data-testid=experiment-view-compare-runs-card]").filter(
            has=page.get_by_role("heading", name="loss", exact=True)
        )
        chart.scroll_into_view_if_needed()
        expect(chart.locator("path.js-line").first).to_be_visible()
        page.screenshot(path=tmp_path / "curves.png")

        page.get_by_role("tab", name="Overview").click()
        page.get_by_text("Show more").click()
        expect(page.get_by_text(re.compile(r"^Promoted\. .*bits per byte"))).to_be_visible()
        expect(page.get_by_text(f"Recipe: train.lr {SLOW} → {GOOD}")).to_be_visible()
        ours, theirs = (
            json.loads(Path(client.download_artifacts(run_id(each), "samples.json")).read_text())[0]["text"]
            for each in (link, printed(first.stdout, "MLflow"))
        )
        cells = page.get_by_role("table").filter(has_text="sim=low").locator("td")
        for cell, sample in ((cells.nth(0), ours), (cells.nth(2), theirs)):
            expect(cell).to_contain_text(printable(" ".join(sample[:100].split())))
        page.wait_for_function("document.querySelector('img[src*=\"loss.svg\"]').naturalWidth > 0")
        page.screenshot(path=tmp_path / "description.png")

        page.get_by_role("link", name="Model registry").click()
        expect(page.get_by_role("row", name=re.compile("^demo"))).to_contain_text(re.compile(r"@\schampion.*Version 2"))
        page.screenshot(path=tmp_path / "champion.png")
