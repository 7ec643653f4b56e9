"""What MLflow is told of a run before it trains, and the links between the two UIs."""

from typing import TYPE_CHECKING, Any

from lmkiln.recipe.schema import Recipe
from lmkiln.recipe.yaml_text import format_yaml
from lmkiln.services.addresses import prefect_ui
from lmkiln.sources.urls import without_secrets
from lmkiln.store.artifact import Artifact
from lmkiln.tasks.download import Inputs

if TYPE_CHECKING:
    from lmkiln.tracking.runs import RunDescription


def describe_run(
    spec: Recipe, key: str, inputs: Inputs, tokenizer: Artifact, tokens: Artifact, data_report: str
) -> "RunDescription":
    from prefect.runtime import flow_run

    from lmkiln.tracking.provenance import code_tags
    from lmkiln.tracking.runs import RunDescription

    recipe = _without_secrets(spec.model_dump(mode="json", exclude_defaults=True))
    inputs_by_name = {
        "data": inputs.data,
        "holdout": inputs.holdout,
        "pretrained": inputs.model,
        "tokenizer": tokenizer,
        "tokens": tokens,
    }
    checksums = {f"checksum.{name}": found.checksum for name, found in inputs_by_name.items() if found}
    link = without_secrets(f"{prefect_ui()}/runs/flow-run/{flow_run.id}")
    links = {"prefect.flow_run_url": link, "mlflow.note.content": f"Trained by [this Prefect run]({link})."}
    texts = {"recipe.yaml": format_yaml(recipe), "data_report.md": data_report}
    return RunDescription(spec.name, key, recipe, checksums | links | code_tags(), texts)


def link_from_prefect(link: str) -> None:
    from prefect.artifacts import create_link_artifact

    create_link_artifact(link, "This run in MLflow", key="mlflow-run", description="Curves, samples and the model")


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_secrets(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value
