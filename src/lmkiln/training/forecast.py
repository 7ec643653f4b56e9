"""What `lmkiln plan` expects of a training on this machine. Of a base model it reads no weights."""

from pathlib import Path
from typing import Any

from lmkiln.data.micro_batches import Layout
from lmkiln.data.mixing import open_split, training_set
from lmkiln.data.tokens import TokenFiles
from lmkiln.models.building import context_limit, stored_skeleton
from lmkiln.models.devices import Hardware, choose_device
from lmkiln.models.files import SETTINGS
from lmkiln.models.parameters import flops_per_token
from lmkiln.recipe.model import Shape
from lmkiln.recipe.schema import Recipe
from lmkiln.recipe.training import Execution, TrainConfig
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import Repo
from lmkiln.training.job import FINE_TUNING_CONTEXT, Job
from lmkiln.training.launcher import process_count
from lmkiln.training.memory import Workload, fitting_passes, require_room
from lmkiln.training.plan import make_plan
from lmkiln.training.trainer import expected_seconds


def forecast(spec: Recipe, base: Repo | None, tokens: TokenFiles | None) -> dict[str, Any]:
    """It needs a base or tokens. Without tokens the time is unknown, and examples are taken to fill the context."""
    try:
        hardware = Hardware(choose_device(spec.train.device), process_count(spec.train) * spec.train.hosts)
        job = _job(spec, base.fetch(name for name in SETTINGS if name in base.files) if base else None)
        work, seconds = _with_tokens(job, tokens, hardware) if tokens else (_without_tokens(job, hardware), None)
        require_room(work)
    except KilnError as error:
        return {"refusal": str(error)}
    passes = fitting_passes(work)
    return {
        "device": hardware.name,
        "memory_gb": round(passes.peak_bytes / 1e9, 1),
        "device_memory_gb": round(work.capacity / 1e9, 1),
        "precision": work.precision,
        "micro_batch_tokens": passes.tokens,
        "activation_checkpointing": passes.recompute,
        "longest_example": work.longest,
        "seconds": 60 * spec.train.minutes if spec.train.minutes else seconds,
    }


def _with_tokens(job: Job, files: TokenFiles, hardware: Hardware) -> tuple[Workload, float]:
    tokens = open_split(files, "train")
    plan = make_plan(job, tokens, hardware, lambda note: None)
    work = Workload.of(job, plan, data := training_set(tokens, plan.context_length), hardware)
    flops = flops_per_token(work.skeleton.requires_grad_(not job.shape.lora), attended=data.longest)
    layout = Layout(tokens.prompted, fitting_passes(work).tokens, together=data.together)
    return work, expected_seconds(job, plan, data, layout, flops, hardware)


def _without_tokens(job: Job, hardware: Hardware) -> Workload:
    assert job.initial_weights
    skeleton, train = stored_skeleton(job.initial_weights), job.train_config
    usual = min(FINE_TUNING_CONTEXT, context_limit(skeleton.config) or FINE_TUNING_CONTEXT)
    precision = hardware.best_precision if train.precision == "auto" else train.precision
    longest = job.shape.context_length or usual
    return Workload(
        skeleton, job.shape, precision, train.weight_precision, longest, float("inf"), True, hardware, job.execution
    )


def _job(spec: Recipe, base: Path | None) -> Job:
    """One that is only planned, and so has no places."""
    settings: dict[str, Any] = {"train_config": spec.train.part(TrainConfig), "execution": spec.train.part(Execution)}
    return Job.model_construct(initial_weights=base, shape=spec.model.part(Shape), **settings)
