"""Runs train-lm/demo through the worker, and says what came of it."""

import asyncio
import json
import logging
from typing import Any
from uuid import UUID

from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.filters import ArtifactFilter, LogFilter

from lmkiln.evaluation.summary_text import summary_text
from lmkiln.orchestration.reporting import JSON_ARTIFACT, SUMMARY_LOG
from lmkiln.pipeline.coco_fallback import deployment_command
from lmkiln.runtime.addresses import prefect_api
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.synthetic import levels_shown

log = logging.getLogger(__name__)


def demo_text() -> str:
    summary = asyncio.run(_run_deployment("train-lm/demo"))
    samples = summary["samples"]
    obeying = sum(levels_shown(sample["text"]) == sample["conditions"] for sample in samples)
    lines = [
        "",
        summary_text(summary),
        f"{obeying} of {len(samples)} samples obey all their conditions. The captions and scores are synthetic.",
        "",
        "Paste these next:",
        "",
        ". .venv/bin/activate",
        "lmkiln up",
        # Not a comment, which an interactive zsh would take for a command.
        f"echo 'This run in MLflow: {summary['mlflow_url']}'",
        deployment_command({}),
    ]
    return "\n".join(lines)


async def _run_deployment(name: str) -> dict[str, Any]:
    async with PrefectClient(prefect_api()) as client:
        deployment = await client.read_deployment_by_name(name)
        run = await client.create_flow_run_from_deployment(deployment.id)
        log.info("Running %s through the worker.", name)
        shown = 0
        while not (run.state and run.state.is_final()):
            await asyncio.sleep(0.5)
            run = await client.read_flow_run(run.id)
            shown += await _show_new_lines(client, run.id, shown)
        if not run.state.is_completed():
            raise KilnError(f"{name} ended as {run.state.name}: {run.state.message}")
        wanted = ArtifactFilter.model_validate({"flow_run_id": {"any_": [run.id]}, "key": {"any_": [JSON_ARTIFACT]}})
        (artifact,) = await client.read_artifacts(artifact_filter=wanted)
        return json.loads(str(artifact.data).removeprefix("```json").removesuffix("```"))


async def _show_new_lines(client: PrefectClient, run_id: UUID, shown: int) -> int:
    lines = await client.read_logs(LogFilter.model_validate({"flow_run_id": {"any_": [run_id]}}), offset=shown)
    for line in lines:
        # The flow's own last lines are the summary, which is printed once the services have stopped.
        if line.name.startswith("lmkiln") and line.name != SUMMARY_LOG:
            log.info("%s", line.message)
    return len(lines)
