"""A run's name and description. Both are written from what MLflow holds, so they can be written again at any time."""

import json
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion

from lmkiln.evaluation.stage import SAMPLES_FILE
from lmkiln.evaluation.summary_text import evenly_spread, sample_line, score_line
from lmkiln.runtime.formatting import shortened
from lmkiln.tracking.client import unless_missing
from lmkiln.tracking.markdown import BODY_CHARACTERS, NOTE_TAG, as_text, from_common_markdown, table, whole_lines
from lmkiln.tracking.runs import set_tags

CHECKSUM_CHARACTERS = 8
SETTINGS_IN_A_NAME = 3
# Where the data lies and where the model goes say nothing of the model.
NOT_FOR_NAMES = ("data.source", "data.holdout.source", "data.sha256", "data.cluster", "publish.", "retrain.keep")
Differences = dict[str, tuple[str | None, str | None]]

LABEL_TAG = "lmkiln.label"
FLOW_RUN_TAG = "prefect.flow_run_url"
RECIPE_FILE = "recipe.yaml"
REPORT_FILE = "data_report.md"
PLOT_FILE = "loss.svg"
SCORE = "holdout_bits_per_byte"
BASE_SCORE = "base_bits_per_byte"
SAMPLES_SHOWN = 4
SAMPLE_CHARACTERS = 200
VALUE_CHARACTERS = 60
SECTION_CHARACTERS = 2200


@dataclass(frozen=True)
class Changes:
    recipe: Differences
    data: Differences
    code: Differences

    def in_a_few_words(self) -> str:
        settings = [
            f"{key}={shortened(new or 'default', 24)}"
            for key, (_, new) in self.recipe.items()
            if not key.startswith(NOT_FOR_NAMES)
        ]
        words = ["new data"] * bool(self.data.keys() & {"checksum of data", "checksum of holdout"})
        words += settings[:SETTINGS_IN_A_NAME] + ["…"] * (len(settings) > SETTINGS_IN_A_NAME)
        if words:
            return ", ".join(words)
        if "checksum of pretrained" in self.data:
            return "new base model"
        return "new code" if self.code else "the same recipe"


def changes_between(old: Run, new: Run) -> Changes:
    return Changes(*(_differences(facts(old), facts(new)) for facts in (_recipe, _data, _code)))


def _recipe(run: Run) -> dict[str, str]:
    return {key: value for key, value in sorted(run.data.params.items()) if not key.startswith("plan.")}


def _data(run: Run) -> dict[str, str]:
    checksums = _tags(run, "checksum.", CHECKSUM_CHARACTERS)
    return _tags(run, "data.") | {f"checksum of {name}": value for name, value in checksums.items()}


def _code(run: Run) -> dict[str, str]:
    commit = _tags(run, "mlflow.source.git.", CHECKSUM_CHARACTERS)
    return {f"git {name}": value for name, value in commit.items()} | _tags(run, "version.")


def _tags(run: Run, prefix: str, characters: int | None = None) -> dict[str, str]:
    tags = sorted(run.data.tags.items())
    return {key.removeprefix(prefix): value[:characters] for key, value in tags if key.startswith(prefix)}


def _differences(old: dict[str, str], new: dict[str, str]) -> Differences:
    return {key: (old.get(key), new.get(key)) for key in new | old if old.get(key) != new.get(key)}


def write_description(
    client: MlflowClient, run: Run, title: str, headline: str, champion: ModelVersion | None, tags: dict[str, str]
) -> None:
    """`tags` arrive together with it."""
    theirs = unless_missing(client.get_run, champion.run_id) if champion and champion.run_id else None
    rival = theirs if theirs and theirs.info.run_id != run.info.run_id else None
    changes = rival and changes_between(rival, run)
    champion_title = f"Champion (version {champion.version})" if champion else ""
    is_scored = SCORE in run.data.metrics
    sections = [
        _facts(run),
        _changes(changes, champion_title) if changes else "",
        f"![The loss by step](get-artifact?path={PLOT_FILE}&run_uuid={run.info.run_id})" if is_scored else "",
        _samples(client, run, rival, champion_title) if is_scored else "",
    ]
    shown = [whole_lines(section, SECTION_CHARACTERS) for section in sections if section]
    body = whole_lines("\n\n".join([*shown, _report(client, run)]).strip(), BODY_CHARACTERS)
    label = run.data.tags.get(LABEL_TAG) or (changes and changes.in_a_few_words()) or _own_words(run)
    name = shortened(f"{title}: {label}", 200)
    set_tags(client, run.info.run_id, tags | {NOTE_TAG: f"{headline}\n\n{body}", "mlflow.runName": name})


def _own_words(run: Run) -> str:
    """With no champion to differ from."""
    base = run.data.params.get("model.pretrained", "").rstrip("/").rpartition("/")[2] or "scratch"
    names = [found.dataset.name for found in run.inputs.dataset_inputs if found.tags[0].value == "training"]
    return " on ".join([f"from {base}", *names[:1]])


def _facts(run: Run) -> str:
    metrics, link = run.data.metrics, run.data.tags.get(FLOW_RUN_TAG)
    origin = f"Trained by [this Prefect run]({link})." if link else ""
    if SCORE not in metrics:
        return origin
    return f"{score_line(metrics)}. {origin}"


def _changes(changes: Changes, champion_title: str) -> str:
    kinds = {"Data": changes.data, "Code": changes.code, "Recipe": changes.recipe}
    lines = [f"- **{kind}:** {line}" for kind, found in kinds.items() for line in _change_lines(found) or ["the same"]]
    return "\n".join([f"### Changes since the {champion_title.lower()}", "", *lines])


def _change_lines(differences: Differences) -> list[str]:
    return [
        as_text(f"{key} {' → '.join(shortened(value or 'not set', VALUE_CHARACTERS) for value in values)}")
        for key, values in differences.items()
    ]


def _samples(client: MlflowClient, run: Run, rival: Run | None, champion_title: str) -> str:
    runs = {"This run": run, champion_title: rival}
    columns = {title: _sample_cells(client, each) for title, each in runs.items() if each}
    return "### Samples\n\n" + table(list(columns), zip_longest(*columns.values(), fillvalue=""))


def _sample_cells(client: MlflowClient, run: Run) -> list[str]:
    """Samples are drawn in one order, so under the same conditions the two columns answer the same prompts."""
    samples: list[dict[str, Any]] = json.loads(_artifact_text(client, run, SAMPLES_FILE) or "[]")
    lines = map(sample_line, evenly_spread(samples, SAMPLES_SHOWN))
    return [f"<p>{as_text(shortened(line, SAMPLE_CHARACTERS))}</p>" for line in lines]


def _report(client: MlflowClient, run: Run) -> str:
    report = from_common_markdown(_artifact_text(client, run, REPORT_FILE))
    return "\n".join(f"##{line}" if line.startswith("#") else line for line in report.splitlines())


def _artifact_text(client: MlflowClient, run: Run, name: str) -> str:
    """Someone may have cleared a run's files away."""
    if name not in (file.path for file in client.list_artifacts(run.info.run_id)):
        return ""
    with TemporaryDirectory() as scratch:
        return Path(client.download_artifacts(run.info.run_id, name, scratch)).read_text("utf-8")
