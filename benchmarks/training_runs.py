"""What the training benchmarks share: tokens, lmkiln's training process, the peers' processes, and scoring."""

import json
import os
import subprocess
import sys
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from lmkiln.data.tokens import TokenFiles
from lmkiln.evaluation.validation_set import ValidationSet
from lmkiln.models.building import load_model
from lmkiln.models.devices import choose_device
from lmkiln.models.loss import SummedLoss
from lmkiln.recipe.model import Shape
from lmkiln.recipe.schema import Sampling
from lmkiln.recipe.training import Execution, TrainConfig, Training
from lmkiln.runtime.environment import SHARING_CORES
from lmkiln.store.artifact import Artifact
from lmkiln.store.opening import open_store
from lmkiln.training.job import Job
from lmkiln.training.launcher import launch

PEER_TRAINERS = [sys.executable, str(Path(__file__).with_name("peer_trainers.py"))]


def prepared(work: Path, recipe: Callable[[], tuple[list[str], dict[str, Any]]]) -> tuple[Artifact, Artifact]:
    """The tokenizer and the tokens. A work folder that has them can be taken to a machine with no network."""
    os.environ["LMKILN_HOME"] = str(work)
    work.mkdir(exist_ok=True)
    record = work / "prepared.json"
    if not record.exists():
        from lmkiln.data.tokenizing import tokenize
        from lmkiln.pipeline.graph import corpus_of
        from lmkiln.recipe.loading import load_recipe

        spec = load_recipe(*recipe())
        _, documents, tokenizer = corpus_of(spec)
        tokens = tokenize(documents, tokenizer, spec.prompt, spec.data.min_unique_tokens)
        record.write_text(json.dumps([(made.stage, made.key) for made in (tokenizer, tokens)]))
    tokenizer, tokens = (open_store().find(*place) for place in json.loads(record.read_text()))
    return tokenizer, TokenFiles.of(tokens)


def train_with_lmkiln(
    tokenizer: Artifact,
    tokens: Artifact,
    pretrained: Path | None,
    shape: Shape,
    settings: Training,
    out: Path,
    reference: str | None = None,
) -> dict[str, Any]:
    """The process that `lmkiln train` starts. Gives the stage's counts."""
    job = Job(
        key=uuid.uuid4().hex,
        inputs={},
        tokens=(tokens.stage, tokens.key),
        tokenizer=tokenizer.path,
        initial_weights=pretrained,
        shape=shape,
        train_config=settings.part(TrainConfig),
        execution=settings.part(Execution),
        sampling=Sampling(),
        out=out,
        reference=reference,
    )
    return launch(job, lambda event: None)


def plain_scores(folder: Path, text: ValidationSet) -> dict[str, float]:
    """Every contender's model is scored alike: padded rows through transformers' own forward pass, in fp32."""
    loss = SummedLoss(load_model(folder).to(device := choose_device()), fast=False)
    with torch.no_grad():
        batches = loss.layout(False, 1024).micro_batches(text.examples)
        return text.scores(sum(loss(batch.to(device)).item() for batch in batches))


def step_seconds(counts: dict[str, Any]) -> list[float]:
    speeds = (event["values"].get("examples_per_second") for event in counts["history"] if event["kind"] == "point")
    return [counts["plan"]["batch_size"] / speed for speed in speeds if speed]


def run_peer(request: dict[str, Any], command: Sequence[str] = PEER_TRAINERS) -> dict[str, Any]:
    """The command takes JSON, and prints JSON as its last line. It gets torch's own setting for waiting threads."""
    environment = os.environ | dict.fromkeys(SHARING_CORES, "300000") | request.get("environment", {})
    done = subprocess.run([*command, json.dumps(request)], capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])
