import os
import random
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from lmkiln.runtime.errors import KilnError
from lmkiln.store.opening import open_store
from lmkiln.training.checkpoint_store import checkpoint_keys
from lmkiln.training.loop import Stopped
from tests.processes import is_alive

LAUNCH = """
import sys
from lmkiln.training.job import Job
from lmkiln.training.launcher import launch
launch(Job.model_validate_json(sys.argv[1]), lambda event: print(event["kind"], event.get("step"), flush=True))
"""


def assert_identical(one, other):
    assert one.weights.keys() == other.weights.keys()
    assert all(torch.equal(weight, other.weights[name]) for name, weight in one.weights.items())
    assert one.curve("loss") == other.curve("loss")
    assert one.curve("interim_holdout_loss") == other.curve("interim_holdout_loss")


def the_trainer():
    (child,) = (child for child in psutil.Process().children() if "lmkiln.training" in child.cmdline())
    return child


@pytest.mark.parametrize(
    "settings",
    [
        {"train.dropout": 0.1, "model.architecture": "gpt2"},
        {"train.precision": "bf16", "train.micro_batch_tokens": 64},
        {"train.precision": "fp16", "train.optimizer": "adamw"},
    ],
)
def test_a_stopped_run_resumes_to_identical_weights(train, make_job, settings):
    settings = settings | {"train.steps": 12, "train.evaluate_every": 3, "train.checkpoint_every": 1}
    job = make_job(settings)
    for stop_at in (1, 6, 7):
        with pytest.raises(Stopped):
            train(job=job, stop_at=stop_at)
    resumed = train(job=job)
    assert "Resuming from the checkpoint of step 7" in resumed.notes
    assert_identical(resumed, train(settings))
    assert len(checkpoint_keys(job.key)) == 2


def test_a_damaged_checkpoint_is_passed_over_for_the_one_before(train, make_job):
    job = make_job({"train.checkpoint_every": 2})
    with pytest.raises(Stopped):
        train(job=job, stop_at=6)
    with (open_store().find("checkpoint", checkpoint_keys(job.key)[-1]).path / "state.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"oops")
    resumed = train(job=job)
    assert "checkpoint of step 4" in resumed.notes
    assert_identical(resumed, train())


@pytest.mark.long
def test_kill_9_at_random_moments_ends_with_identical_weights_and_no_orphan(train_in_child, make_job):
    # A checkpoint at every step, so that many kills fall into a save.
    settings = {"train.steps": 400, "train.checkpoint_every": 1, "train.precision": "auto"}
    job, draw = make_job(settings), random.Random(0)
    for victim in ("launcher", "trainer", "trainer"):
        command = [sys.executable, "-c", LAUNCH, job.model_dump_json()]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as launcher:
            next(line for line in launcher.stdout if line.startswith("start"))
            next(line for line in launcher.stdout if line.startswith("point"))
            time.sleep(draw.uniform(0.1, 0.3))
            (trainer,) = psutil.Process(launcher.pid).children()
            (launcher if victim == "launcher" else trainer).kill()
            assert launcher.wait() != 0
        deadline = time.monotonic() + 30
        while is_alive(trainer):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    resumed = train_in_child(job=job)
    assert "Resuming" in resumed.notes
    assert_identical(resumed, train_in_child(settings))


def test_sigterm_saves_first(train_in_child, make_job):
    job = make_job({"train.steps": 100_000})

    def terminate(event):
        if event["kind"] == "point" and event["step"] == 1:
            the_trainer().send_signal(signal.SIGTERM)

    with pytest.raises(KilnError, match="has saved"):
        train_in_child(job=job, listen=terminate)
    assert len(checkpoint_keys(job.key)) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's memory, which only Linux can")
@pytest.mark.long
def test_running_out_of_memory_halves_the_pass_and_goes_on(train_in_child, plain_text):
    def limit_memory(event):
        if event["kind"] == "start":
            room = the_trainer().memory_info().data + 700 * 2**20
            the_trainer().rlimit(psutil.RLIMIT_DATA, (room, room))

    wide = {"model.config.intermediate_size": 2048, "train.batch_size": 256, "train.micro_batch_tokens": 16384}
    outcome = train_in_child(plain_text | wide | {"train.steps": 2}, listen=limit_memory)
    assert "Memory ran out. Going on with train.micro_batch_tokens=8192" in outcome.notes
    assert [step for step, _ in outcome.curve("loss")] == [1, 2]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.long
def test_a_compiled_run_takes_the_same_steps_and_resumes_to_identical_weights(
    train, train_in_child, make_job, plain_text
):
    job = make_job(plain_text | {"train.compile": True, "train.checkpoint_every": 5})
    whole = train_in_child(job=job)
    assert "Compiling" in whole.notes
    assert whole.values("loss") == pytest.approx(train(plain_text).values("loss"), rel=1e-3)
    resumed = train_in_child(job=job.model_copy(update={"out": job.out.with_name("resumed")}))
    assert "checkpoint of step 5" in resumed.notes
    assert_identical(resumed, whole)


@pytest.mark.parametrize(
    ("ending", "resumes"),
    [("os.kill(os.getpid(), 9)", True), ("os.kill(os.getpid(), 11)", False), ("os.no_such_thing", False)],
)
def test_only_a_process_that_was_killed_from_outside_is_said_to_resume(train_in_child, monkeypatch, ending, resumes):
    command = [sys.executable, "-c", f"import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {ending}"]
    monkeypatch.setattr("lmkiln.training.launcher.training_command", lambda _: (command, {}))
    monkeypatch.setattr("lmkiln.training.launcher._kills_for_memory", lambda: 0)
    with pytest.raises(KilnError, match="The training process") as raised:
        train_in_child()
    assert ("same command" in str(raised.value)) == resumes
