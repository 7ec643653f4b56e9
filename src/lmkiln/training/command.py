"""The command and the environment of a training process."""

import os
import re
import shutil
import subprocess
import sys

from lmkiln.lifeline import owned_environment
from lmkiln.recipe.training import Execution

# glibc hands large blocks back at once, and each step would then fault all its tensors in again.
MALLOC_SETTINGS = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_TOP_PAD_": str(2**26),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # transparent huge pages
}
# Kubeflow, MPI and `accelerate launch` set these. accelerate would obey, and wait for ranks that nobody starts.
OF_OTHER_LAUNCHERS = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|(ACCELERATE|PET|PMI|MPI|(OMPI|MV2)_COMM_WORLD)_\w+")


def training_command(execution: Execution) -> tuple[list[str], dict[str, str]]:
    """What the user's own environment sets stands, but the recipe alone says which ranks there are."""
    from loky import cpu_count

    processes, cores = _process_count(execution), cpu_count()
    # The working folder's own modules must not stand in for ours.
    command, defaults = [sys.executable, "-m", "lmkiln.training"], MALLOC_SETTINGS | {"PYTHONSAFEPATH": "1"}
    if processes * execution.hosts > 1:
        command[1:1] = ["-m", "lmkiln.training.torchrun", f"--nproc-per-node={processes}"]
    # torch takes every core of the host, whatever a container's quota and the other ranks.
    if processes * execution.hosts > 1 or cores != os.cpu_count():
        defaults["OMP_NUM_THREADS"] = str(max(1, cores // processes))
    inherited = {name: value for name, value in owned_environment().items() if not OF_OTHER_LAUNCHERS.fullmatch(name)}
    return command, defaults | inherited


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
