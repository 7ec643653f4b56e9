"""The command and the environment of a training process."""

import os
import shutil
import subprocess
import sys

from lmkiln.lifeline import owned_environment
from lmkiln.recipe.training import Execution

# glibc hands large blocks back at once, and each step would then fault all its tensors in again.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_TOP_PAD_": str(2**26)}


def training_command(execution: Execution) -> tuple[list[str], dict[str, str]]:
    """What the user's own environment sets stands."""
    processes = _process_count(execution)
    # The working folder's own modules must not stand in for ours.
    command, defaults = [sys.executable, "-m", "lmkiln.training"], KEEP_FREED_MEMORY | {"PYTHONSAFEPATH": "1"}
    if processes * execution.hosts > 1:
        command[1:1] = ["-m", "lmkiln.training.torchrun", f"--nproc-per-node={processes}"]
        defaults["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // processes))
    return command, defaults | owned_environment()


def _process_count(execution: Execution) -> int:
    if execution.processes != "auto":
        return execution.processes
    if execution.device not in ("auto", "cuda") or not shutil.which("nvidia-smi"):
        return 1
    if subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout.count("\n") < 2:
        return 1
    # Only torch knows which of them it may use.
    asking = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return max(1, int(subprocess.run(asking, capture_output=True, check=True).stdout))
