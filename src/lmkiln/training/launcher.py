"""Runs a job in a child process and shows its events. When memory runs out, it tries smaller micro-batches.

It never imports torch.
"""

import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lmkiln.recipe.training import Execution
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.processes import OWNER, SECONDS_TO_SAVE, as_owner
from lmkiln.runtime.progress import progress
from lmkiln.store.artifact import Counts
from lmkiln.training.hosts import lost_a_peer
from lmkiln.training.job import Event, Job

# glibc hands large blocks back at once, and each step would then fault all its tensors in again.
MALLOC_SETTINGS = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_TOP_PAD_": str(2**26),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # transparent huge pages
}
# Kubeflow, MPI and `accelerate launch` set these. accelerate would obey, and wait for ranks that nobody starts.
OF_OTHER_LAUNCHERS = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|(ACCELERATE|PET|PMI|MPI|(OMPI|MV2)_COMM_WORLD)_\w+")

log = logging.getLogger(__name__)
Listener = Callable[[Event], None]
SMALLEST_PASS = 64
# Any other, such as SIGSEGV, comes from the process's own work.
SIGNALS_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def training_command(execution: Execution) -> tuple[list[str], dict[str, str]]:
    """What the user's own environment sets stands, but the recipe alone says which ranks there are."""
    from loky import cpu_count

    processes, cores = process_count(execution), cpu_count()
    # The working folder's own modules must not stand in for ours.
    command, defaults = [sys.executable, "-m", "lmkiln.training"], MALLOC_SETTINGS | {"PYTHONSAFEPATH": "1"}
    if processes * execution.hosts > 1:
        command[1:1] = ["-m", "lmkiln.training.torchrun", f"--nproc-per-node={processes}"]
    # torch takes every core of the host, whatever a container's quota and the other ranks.
    if processes * execution.hosts > 1 or cores != os.cpu_count():
        defaults["OMP_NUM_THREADS"] = str(max(1, cores // processes))
    inherited = {name: value for name, value in os.environ.items() if not OF_OTHER_LAUNCHERS.fullmatch(name)}
    return command, defaults | inherited


def process_count(execution: Execution) -> int:
    if execution.processes != "auto":
        return execution.processes
    if execution.device not in ("auto", "cuda") or not shutil.which("nvidia-smi"):
        return 1
    if subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout.count("\n") < 2:
        return 1
    # Only torch knows which of them it may use.
    asking = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return max(1, int(subprocess.run(asking, capture_output=True, check=True).stdout))


def launch(job: Job, listen: Listener) -> Counts:
    while True:
        last = _run_child(job, listen)
        if "done" in last:
            return last["done"]["counts"]
        if "out_of_memory" not in last:
            raise KilnError(last["error"]["text"])
        tokens = last.get("start", {}).get("micro_batch_tokens", 0)
        if tokens <= SMALLEST_PASS:
            raise KilnError(
                "Memory ran out, and smaller passes would not help. Try a smaller model or model.context_length, "
                "model.lora with model.quantize=nf4, or train.sharding=fsdp on several GPUs."
            )
        if job.execution.hosts > 1:
            raise KilnError(
                f"Memory ran out. Run the command again on every host with train.micro_batch_tokens={tokens // 2}, "
                "and it resumes."
            )
        listen({"kind": "note", "text": f"Memory ran out. Going on with train.micro_batch_tokens={tokens // 2}."})
        job = job.model_copy(update={"halvings": job.halvings + 1})


def _run_child(job: Job, listen: Listener) -> dict[str, Event]:
    """Gives the last event of each kind."""
    last: dict[str, Event] = {}
    kills_before = _kills_for_memory()
    with (
        tempfile.NamedTemporaryFile("w", suffix=".json") as job_file,
        tempfile.TemporaryFile("w+", errors="replace") as output,
        as_owner() as owner,
    ):
        print(job.model_dump_json(), file=job_file, flush=True)
        command, environment = training_command(job.execution)
        # In its own session, so that it is asked to stop only once: torchrun does not wait for its ranks a second time.
        with subprocess.Popen(
            [*command, job_file.name],
            stdout=subprocess.PIPE,
            stderr=output,
            env=environment | {OWNER: owner},
            text=True,
            start_new_session=True,
        ) as child:
            try:
                for event in (
                    json.loads(line) for line in child.stdout or [] if line.startswith("{") and line.endswith("\n")
                ):
                    last[event["kind"]] = event
                    listen(event)
            except BaseException:
                _stop(child)
                raise
        if not last.keys() & {"done", "error", "out_of_memory"}:
            output.seek(0)
            last |= _explain_death(child.returncode, output.read(), _kills_for_memory() > kills_before)
    return last


def _explain_death(code: int, output: str, killed_for_memory: bool) -> dict[str, Event]:
    if killed_for_memory:
        return {"out_of_memory": {}}
    # The other ranks then fail too, at length, and torchrun ends them with SIGTERM.
    if rank := re.search(r"rank +: (\d+) .*\n +exitcode +: -9\b", output):
        return {"error": {"text": f"Rank {rank[1]} of the training was killed. The same command resumes it."}}
    if lost_a_peer(output):
        text = "Another host has stopped, and its own output says why. Put that right, and start all hosts again."
        return {"error": {"text": text}}
    if -code in SIGNALS_FROM_OUTSIDE:
        return {"error": {"text": f"The training process was killed by signal {-code}. The same command resumes it."}}
    cause = f"crashed with signal {-code}" if code < 0 else f"failed with code {code}"
    tail = "\n".join(output.splitlines()[-60:])
    text = f"The training process {cause}, and is likely to again until the cause is put right.\n{tail}"
    return {"error": {"text": text.strip()}}


def _stop(child: subprocess.Popen[str]) -> None:
    """A second Ctrl-C ends the wait. A second SIGTERM does not: at shutdown both the system and the worker send one."""
    child.terminate()
    deadline = time.monotonic() + SECONDS_TO_SAVE
    log.info("Stopping. Training saves a checkpoint first.")
    while child.poll() is None and (left := deadline - time.monotonic()) > 0:
        try:
            child.communicate(timeout=left)
        except KeyboardInterrupt:
            break
        except BaseException:
            continue
    child.kill()


def _kills_for_memory() -> int:
    """Linux ends a process that takes too much without a word, but counts it."""
    counters = Path("/proc/vmstat")
    found = re.search(r"^oom_kill (\d+)", counters.read_text(), re.MULTILINE) if counters.exists() else None
    return int(found[1]) if found else 0


@contextmanager
def watching(also: Listener, label: str = "Training", unit: str = "steps") -> Iterator[Listener]:
    with progress(label, 0, unit) as work:

        def listen(event: Event) -> None:
            values = event.get("values", {})
            match event["kind"]:
                case "note":
                    log.info("%s", event["text"])
                case "start":
                    work.total, work.done = event["steps"], event["step"]
                case "pace":
                    work.estimate = event["seconds_left"]
                    work.advance(event["step"] - work.done)
                case "done":
                    work.done = event["counts"].get("steps", work.done)
                case "point" if "loss" in values:
                    work.detail = f"loss {values['loss']:.3f}"
                # A resumed run tells its history again before it starts.
                case "point" if work.total:
                    accuracy = values.get("interim_preference_accuracy")
                    ranked = "" if accuracy is None else f", preference accuracy {accuracy:.1%}"
                    log.info(
                        "Step %s: held-out loss %.4f%s", f"{event['step']:,}", values["interim_holdout_loss"], ranked
                    )
            also(event)

        yield listen
