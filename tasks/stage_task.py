"""A step of the pipeline as a Prefect task, and all else that the pipeline asks of the flow run around it."""

from collections.abc import Callable
from typing import Any

from prefect import flow, task
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.events import emit_event
from prefect.runtime import flow_run
from prefect.states import Completed, State
from prefect.utilities.annotations import opaque

from lmkiln.orchestration.prefect_server import model_event
from lmkiln.orchestration.reporting import ending_calmly, plain_name, reported, result_of
from lmkiln.orchestration.supervision import stop_if_asked
from lmkiln.pipeline.context import Context, R
from lmkiln.runtime.addresses import flow_run_page


def flow_context() -> Context:
    return Context(FlowRun())


class FlowRun:
    def run_task(self, name: str, call: Callable[[], R], inputs: tuple[Any, ...]) -> R:
        def completed() -> State:
            result = call()
            return Completed(name="Cached" if result.cached else "Completed", data=result)

        @task(name=name, cache_policy=NO_CACHE, persist_result=False)
        def run(*inputs: Any) -> State:
            return ending_calmly(completed)

        stop_if_asked()
        # Prefect draws an edge for each argument that another task returned. It need not look inside them.
        return result_of(run(*map(opaque, inputs), return_state=True))

    def run_subflow(self, kind: str, label: str, settings: dict[str, Any], call: Callable[[], Any]) -> Any:
        # The name is a function, since Prefect reads a text as a template.
        @flow(name=kind, flow_run_name=lambda: plain_name(label), persist_result=False)
        @reported
        def subflow(settings: dict[str, Any]) -> Any:
            return call()

        return result_of(subflow(settings, return_state=True))

    def origin_tags(self) -> dict[str, str]:
        from lmkiln.tracking.description import FLOW_RUN_TAG

        return {FLOW_RUN_TAG: flow_run_page(flow_run.id), "mlflow.source.name": f"{flow_run.flow_name}/{flow_run.name}"}

    def show_link(self, mlflow_url: str) -> None:
        create_link_artifact(
            mlflow_url, "This run in MLflow", key="mlflow-run", description="Curves, samples and the model"
        )

    def show_data_report(self, markdown: str) -> None:
        create_markdown_artifact(markdown, key="data-report")

    def announce(self, model: str, outcome: str, version: int, reason: str, url: str) -> None:
        emit_event(**model_event(model, outcome, version, reason, url))
