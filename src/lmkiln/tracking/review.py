"""The page that a run's link opens: its verdict, its loss, its samples and what changed since the champion.

MLflow folds a description to a few lines, so this is an artifact, which it shows whole. The page loads nothing.
"""

import json
import re
from base64 import b64encode
from dataclasses import dataclass
from functools import reduce
from io import StringIO
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jinja2 import Template
from markdown_it import MarkdownIt
from markupsafe import Markup
from mlflow import MlflowClient
from mlflow.entities import Run

from lmkiln.evaluation.stage import SAMPLES_FILE
from lmkiln.evaluation.summary_text import breakdown_lines, evenly_spread, sample_lines, score_line
from lmkiln.runtime.formatting import printable, shortened
from lmkiln.tracking.changes import Changes
from lmkiln.tracking.client import REVIEW_FILE
from lmkiln.training.job import Event

RECIPE_FILE = "recipe.yaml"
REPORT_FILE = "data_report.md"
PLOT_FILE = "loss.svg"
SCORE = "holdout_bits_per_byte"
CHAMPION_TASKS = "champion_tasks"
SAMPLES_SHOWN = 4
SAMPLE_CHARACTERS = 300
HEADLINE_CHARACTERS = 1000
# In a window of 1280 by 800, with MLflow's panels open, it has 490 by 590 pixels.
PAGE = """<!DOCTYPE html>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 13px/1.35 sans-serif; margin: 6px; color: #111; background: white; overflow-wrap: anywhere }
p, ul { margin: 6px 0 } h1, h2 { font-size: 14px; margin: 10px 0 2px } img { width: 100%; max-width: 600px }
table { border-collapse: collapse } #samples { width: 100%; table-layout: fixed }
#samples td { white-space: pre-line }
th, td { text-align: left; vertical-align: top; padding: 3px 10px 3px 0; border-bottom: 1px solid #ddd }
</style>
{{ headline }}
{% if scores %}<p id="scores">{{ scores }}.</p>
{% if breakdown %}<ul id="breakdown">{% for line in breakdown %}<li>{{ line }}</li>{% endfor %}</ul>{% endif %}
<img alt="The loss by step" src="data:image/svg+xml;base64,{{ plot }}">
<h2>Samples</h2>
<table id="samples"><tr>{% for title in titles %}<th>{{ title }}</th>{% endfor %}</tr>
{% for row in samples %}<tr>{% for sample in row %}<td>{{ sample }}</td>{% endfor %}</tr>
{% endfor %}</table>
{% else %}<div id="progress"><p>The loss shows here after half a minute. Model metrics has it live.</p></div>
{% endif %}{% if changes %}<h2>Changes since the champion (version {{ champion }})</h2>
<ul id="changes">{% for kind, line in changes %}<li><b>{{ kind }}:</b> {{ line }}</li>
{% endfor %}</ul>
{% endif %}{{ report }}"""
PROGRESS = """<div id="progress"><p>As of step {{ step }}. Model metrics has the curves live.</p>
<img alt="The loss by step" src="data:image/svg+xml;base64,{{ plot }}">
{% if samples %}<h2>Samples</h2>{% for sample in samples %}<p>{{ sample }}</p>{% endfor %}{% endif %}</div>"""


@dataclass(frozen=True)
class Headline:
    state: str
    sentence: str = ""

    def html(self) -> Markup:
        return Markup('<p id="headline"><b>{}.</b> {}</p>').format(
            self.state, _shown(self.sentence, HEADLINE_CHARACTERS)
        )


def write_review(client: MlflowClient, run: Run, headline: Headline, rival: Run | None, champion: str) -> None:
    """From what MLflow holds. `rival` is the run of the version `champion`."""
    is_scored = SCORE in run.data.metrics
    runs = {"This run": run, f"Champion (version {champion})": rival}
    columns = {title: _samples(client, each) for title, each in runs.items() if each and is_scored}
    page = Template(PAGE, autoescape=True).render(
        headline=headline.html(),
        scores=is_scored and score_line(run.data.metrics),
        breakdown=breakdown_lines(nested_metrics(run)),
        plot=is_scored and b64encode(_artifact_text(client, run, PLOT_FILE).encode()).decode(),
        titles=list(columns),
        samples=zip_longest(*columns.values(), fillvalue=""),
        champion=champion,
        changes=rival and [(kind, printable(line)) for kind, line in Changes(rival, run).lines()],
        report=Markup(MarkdownIt("js-default").render(_artifact_text(client, run, REPORT_FILE))),
    )
    client.log_text(run.info.run_id, page, REVIEW_FILE)


def nested_metrics(run: Run) -> dict[str, Any]:
    """As a summary has them: tasks.NAME lies under tasks."""
    nested: dict[str, Any] = {}
    for key, value in sorted(run.data.metrics.items()):
        *sections, last = key.split(".")
        reduce(lambda inner, section: inner.setdefault(section, {}), sections, nested)[last] = value
    return nested


def replace_headline(client: MlflowClient, run: Run, headline: Headline) -> None:
    """The rest of the page is a record."""
    _replace(client, run, '<p id="headline">.*?</p>', str(headline.html()))


def show_progress(client: MlflowClient, run: Run, history: list[Event]) -> None:
    """Until the model is scored: the loss so far, and the latest samples."""
    if steps := [event["step"] for event in history if event["kind"] == "point"]:
        texts: list[str] = next((event["texts"] for event in reversed(history) if event["kind"] == "samples"), [])
        section = Template(PROGRESS, autoescape=True).render(
            step=f"{max(steps):,}",
            plot=b64encode(loss_plot(history).encode()).decode(),
            samples=[_shown(text, SAMPLE_CHARACTERS) for text in texts[:SAMPLES_SHOWN]],
        )
        _replace(client, run, '<div id="progress">.*?</div>', section)


def _replace(client: MlflowClient, run: Run, element: str, markup: str) -> None:
    page = _artifact_text(client, run, REVIEW_FILE)
    if (new := re.sub(element, lambda _: markup, page, count=1, flags=re.DOTALL)) != page:
        client.log_text(run.info.run_id, new, REVIEW_FILE)


def loss_plot(history: list[Event]) -> str:
    """As SVG."""
    from matplotlib.figure import Figure

    figure, svg = Figure(figsize=(6, 2.2), layout="constrained"), StringIO()
    axes = figure.add_subplot(xlabel="step", ylabel="loss")
    for name, label, style in (("loss", "training", "-"), ("interim_holdout_loss", "held out", "o-")):
        points = [event for event in history if event["kind"] == "point" and name in event["values"]]
        axes.plot([each["step"] for each in points], [each["values"][name] for each in points], style, label=label)
    axes.legend(loc="upper right")
    figure.savefig(svg, format="svg")
    return svg.getvalue()


def _samples(client: MlflowClient, run: Run) -> list[str]:
    """Samples are drawn in one order, so under the same conditions the two columns answer the same prompts."""
    samples = json.loads(_artifact_text(client, run, SAMPLES_FILE) or "[]")
    shown = (sample_lines(sample, 2 * SAMPLE_CHARACTERS) for sample in evenly_spread(samples, SAMPLES_SHOWN))
    return ["\n".join(_shown(line, SAMPLE_CHARACTERS) for line in lines) for lines in shown]


def _shown(text: str, most: int) -> str:
    return printable(shortened(" ".join(text.split()), most)).encode(errors="backslashreplace").decode()


def _artifact_text(client: MlflowClient, run: Run, name: str) -> str:
    """Someone may have cleared a run's files away."""
    if name not in (file.path for file in client.list_artifacts(run.info.run_id)):
        return ""
    with TemporaryDirectory() as scratch:
        return Path(client.download_artifacts(run.info.run_id, name, scratch)).read_text("utf-8")
