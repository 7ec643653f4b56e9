"""What MLflow is told of a run before it trains, and the links between the two UIs."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from lmkiln.recipe.schema import Recipe
from lmkiln.recipe.yaml_text import format_yaml
from lmkiln.redaction import redacted_values, without_secrets
from lmkiln.scopes import scoped
from lmkiln.services.addresses import flow_run_page
from lmkiln.store.artifact import Artifact
from lmkiln.tasks.download import Inputs

if TYPE_CHECKING:
    from lmkiln.tracking.runs import DataSet, RunDescription

_more_tags: ContextVar[dict[str, str]] = ContextVar("more_tags")


def tagging_runs(tags: dict[str, str]) -> AbstractContextManager[object]:
    return scoped(_more_tags, tags)


def describe_run(
    spec: Recipe, inputs: Inputs, tokenizer: Artifact, tokens: Artifact, data_report: str
) -> "RunDescription":
    from lmkiln.tracking.description import RECIPE_FILE, REPORT_FILE
    from lmkiln.tracking.runs import RunDescription

    recipe = redacted_values(spec.model_dump(mode="json", exclude_defaults=True))
    inputs_by_name = {
        "data": inputs.data,
        "holdout": inputs.holdout,
        "pretrained": inputs.model,
        "tokenizer": tokenizer,
        "tokens": tokens,
    }
    checksums = {f"checksum.{name}": found.checksum for name, found in inputs_by_name.items() if found}
    counts = {name: tokens.counts[name] for name in ("documents", "train_tokens", "holdout_tokens")}
    sizes = {f"data.{name}": f"{count:,}" for name, count in (counts | {"files": len(inputs.data.files)}).items()}
    texts = {RECIPE_FILE: format_yaml(recipe), REPORT_FILE: data_report}
    return RunDescription(
        recipe, checksums | sizes | origin_tags() | _more_tags.get({}), texts, _data_sets(spec, inputs)
    )


def origin_tags() -> dict[str, str]:
    """The code and the Prefect run."""
    from prefect.runtime import flow_run

    from lmkiln.tracking.description import FLOW_RUN_TAG
    from lmkiln.tracking.provenance import code_tags

    return code_tags() | {FLOW_RUN_TAG: flow_run_link(), "mlflow.source.name": f"{flow_run.flow_name}/{flow_run.name}"}


def flow_run_link() -> str:
    from prefect.runtime import flow_run

    return flow_run_page(flow_run.id)


def link_from_prefect(link: str) -> None:
    from prefect.artifacts import create_link_artifact

    create_link_artifact(link, "This run in MLflow", key="mlflow-run", description="Curves, samples and the model")


def _data_sets(spec: Recipe, inputs: Inputs) -> "list[DataSet]":
    from lmkiln.tracking.runs import DataSet

    sides = [("training", spec.data.source, inputs.data), ("evaluation", spec.data.holdout.source, inputs.holdout)]
    return [
        DataSet(
            context,
            [without_secrets(place) for place in redacted_values([places] if isinstance(places, str) else places)],
            source.checksum,
            {"files": len(source.files), "bytes": source.size},
        )
        for context, places, source in sides
        if source
    ]
