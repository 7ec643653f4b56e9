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

pytestmark = pytest.mark.long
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
        "from lmkiln.pipeline import evaluation; evaluation.exported_model = lambda *_: 1 / 0;"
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
        page.set_viewport_size({"width": 1280, "height": 800})
        page.set_default_timeout(PATIENCE)
        expect.set_options(timeout=PATIENCE)
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        yield page


def test_the_printed_link_shows_the_graph(first, tmp_path):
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


def is_on_screen(page, element):
    """Whole, and covered neither by a panel nor by the edge of the frame that holds it."""
    box, frame = element.bounding_box(), page.locator("iframe").bounding_box()
    right, bottom = min(frame["x"] + frame["width"], 1280), min(frame["y"] + frame["height"], 800)
    return box["x"] + box["width"] <= right and box["y"] + box["height"] <= bottom


def test_a_first_visit_to_the_printed_link_shows_the_verdict_the_loss_and_the_samples(first, sweep, client, tmp_path):
    with browser_page() as page:
        page.goto(link := printed(sweep.stdout, "MLflow"))
        review = page.frame_locator("iframe")
        verdict, plot, cells = review.locator("#headline"), review.get_by_alt_text("loss"), review.locator("td")
        expect(verdict).to_have_text(re.compile(r"^Promoted\. Better than version 1: .*bits per byte"))
        expect(page.get_by_text("MLflow Assistant").first).to_be_visible()
        page.screenshot(path=tmp_path / "review.png")
        assert plot.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
        for number, each in enumerate((link, printed(first.stdout, "MLflow"))):
            sample = json.loads(Path(client.download_artifacts(run_id(each), "samples.json")).read_text())[0]["text"]
            expect(cells.nth(number)).to_contain_text(printable(" ".join(sample[:100].split())))
        assert all(is_on_screen(page, element) for element in (verdict, plot, cells.nth(0), cells.nth(1)))
        expect(review.locator("#changes")).to_contain_text(f"Recipe: train.lr {SLOW} → {GOOD}")

        page.get_by_role("tab", name="Model metrics").click()
        page.get_by_placeholder("Search metric charts").fill("^loss$")
        chart = page.locator("[data-testid=experiment-view-compare-runs-card]").filter(
            has=page.get_by_role("heading", name="loss", exact=True)
        )
        expect(chart.locator("path.js-line").first).to_be_visible()

        page.get_by_role("link", name="Model registry").click()
        expect(page.get_by_role("row", name=re.compile("^demo"))).to_contain_text(re.compile(r"@\schampion.*Version 2"))
        # On a first visit, a dialog about the registry covers the links.
        page.goto(link.partition("#")[0] + "#/models/demo/versions/2")
        expect(page.get_by_text(re.compile(r"^Promoted\. Better than version 1")).first).to_be_in_viewport()
    assert printed(first.stderr, "Review") == printed(first.stdout, "MLflow")


def test_other_sampling_values_get_a_run_of_their_own_and_a_rollback_is_listed(project, sweep, client):
    champion = run_id(printed(sweep.stdout, "MLflow"))

    def record():
        files = Path(client.download_artifacts(champion, "")).rglob("*.*")
        return client.get_run(champion).to_dictionary(), {file.name: file.read_bytes() for file in files}

    before = record()
    cooler = project.json(f"lmkiln train {TINY} train.lr={GOOD} sampling.temperature=0.2")
    assert (cooler["stages"]["train"]["status"], cooler["model_version"], record()) == ("cached", 3, before)
    assert cooler["verdict"].startswith("It has the same weights as version 2.")
    assert len(client.get_metric_history(cooler["mlflow_run_id"], "loss")) == 30

    project.shell("lmkiln promote demo 1")
    listed = project.shell("lmkiln runs demo").stdout
    assert re.search(r"v3: sampling.temperature=0.2 +finished .* rejected ", listed)
    assert re.search(r"v2: .* rolled back to version 1 ", listed)
    assert re.search(r"v1: .* promoted by hand, champion ", listed)
