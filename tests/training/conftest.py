import json
import random
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lmkiln.pipeline.graph import corpus_of
from lmkiln.pipeline.preparation import tokenize
from lmkiln.recipe.loading import load_recipe
from lmkiln.recipe.model import Shape
from lmkiln.recipe.training import Execution, TrainConfig
from lmkiln.training.distributed import Ranks
from lmkiln.training.job import Events, Job
from lmkiln.training.launcher import launch
from lmkiln.training.session import run_job

TINY = {"model.config": {"hidden_size": 32, "num_attention_heads": 2}, "train.precision": "fp32", "train.device": "cpu"}


@dataclass
class Outcome:
    job: Job
    counts: dict
    events: list

    @property
    def weights(self):
        return load_file(self.job.out / "model.safetensors")

    @property
    def notes(self):
        return "\n".join(event["text"] for event in self.events if event["kind"] == "note")

    def curve(self, name):
        points = (event for event in self.counts["history"] if event["kind"] == "point")
        return [(point["step"], point["values"][name]) for point in points if name in point["values"]]

    def values(self, name):
        return [value for _, value in self.curve(name)]


@pytest.fixture(scope="session")
def training_home(tmp_path_factory):
    return tmp_path_factory.mktemp("training-home")


@pytest.fixture(autouse=True)
def home(training_home, monkeypatch):
    """One store for all these tests, so that their tokens are made once."""
    monkeypatch.setenv("LMKILN_HOME", str(training_home))
    monkeypatch.setenv("PYTHONWARNINGS", "ignore")
    return training_home


@pytest.fixture(scope="session")
def plain_text(training_home):
    """Overrides that turn the demo recipe into one for plain text: documents that count upward."""
    draw, path = random.Random(0), training_home / "counting.jsonl"
    spans = ((draw.randrange(60), draw.randrange(5, 60)) for _ in range(600))
    path.write_text(
        "".join(json.dumps({"text": " ".join(f"n{n % 60}" for n in range(a, a + b))}) + "\n" for a, b in spans)
    )
    data = {"data.source": str(path), "data.text": None, "data.holdout.group_by": None, "data.clean": None}
    return data | {"prompt": None, "tokenizer.kind": "whitespace", "train.batch_size": 4, "train.steps": 8}


@pytest.fixture
def make_job(tmp_path):
    def make(overrides=None):
        spec = load_recipe("demo", TINY | {"train.steps": 8, "train.batch_size": 16} | (overrides or {}))
        _, documents, tokenizer = corpus_of(spec)
        tokens = tokenize.run(documents, tokenizer, spec.data, spec.prompt)
        key = uuid.uuid4().hex
        return Job(
            key=key,
            inputs={},
            tokens=(tokens.stage, tokens.key),
            tokenizer=tokenizer.path,
            initial_weights=spec.model.pretrained and Path(spec.model.pretrained),
            shape=spec.model.part(Shape),
            train_config=spec.train.part(TrainConfig),
            execution=spec.train.part(Execution),
            sampling=spec.sampling,
            out=tmp_path / key,
        )

    return make


@pytest.fixture
def train(make_job):
    """Trains in this process, which spares each test the imports."""

    def run(overrides=None, job=None, stop_at=None):
        job, heard, stop = job or make_job(overrides), [], threading.Event()

        class Listening(Events):
            def emit(self, kind, **values):
                super().emit(kind, **values)
                heard.append({"kind": kind, **values})
                if kind == "point" and values["step"] == stop_at:
                    stop.set()

        return Outcome(job, run_job(job, Ranks(torch.device("cpu")), Listening(None), stop), heard)

    return run


@pytest.fixture
def train_in_child(make_job):
    def run(overrides=None, job=None, listen=lambda event: None):
        job, heard = job or make_job(overrides), []
        return Outcome(job, launch(job, lambda event: (heard.append(event), listen(event))), heard)

    return run
