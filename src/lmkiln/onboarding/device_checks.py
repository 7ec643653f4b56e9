"""Whether torch can use this machine's hardware."""

import os
import shutil
import subprocess
from collections.abc import Iterator

import torch

from lmkiln.models.devices import Hardware, choose_device, require_kernels
from lmkiln.onboarding.finding import Finding
from lmkiln.runtime.errors import KilnError, first_line
from lmkiln.training.trainer import has_compiler


def check_devices(asked: str) -> Iterator[Finding]:
    if not torch.cuda.is_available() and (gpus := _nvidia_gpus()):
        yield _unused(*gpus[0])
    device = choose_device(asked)
    if device.type == "cuda":
        _try_gpus()
    hardware = Hardware(device, torch.cuda.device_count() if device.type == "cuda" else 1)
    yield Finding("device", "ok", f"{hardware.name}, torch {torch.__version__}")
    reason = ", as this device has no units for bf16" * (hardware.best_precision != "bf16")
    yield Finding("precision", "ok", f"{hardware.best_precision}{reason}")
    if device.type != "mps" and not has_compiler(device.type):
        fix = "Install a C++ compiler and Python's headers. On Debian: apt install g++ python3-dev"
        yield Finding("compiler", "note", "missing, so long runs are not compiled, and take longer", fix)


def _try_gpus() -> None:
    for index in range(torch.cuda.device_count()):
        try:
            require_kernels(torch.device("cuda", index))
        except RuntimeError as error:
            raise KilnError(
                f"GPU {index} does not compute: {first_line(error)}\nSee in nvidia-smi what else is using it."
            ) from error


def _nvidia_gpus() -> list[list[str]]:
    """The name and driver of each, whether or not torch sees it."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    lines = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    return [line.rsplit(", ", 1) for line in lines if ", " in line]


def _unused(name: str, driver: str) -> Finding:
    if not torch.version.cuda:
        cause = f"torch {torch.__version__} is a build without CUDA"
        fix = "On Linux, PyPI's build has it: pip uninstall -y torch && pip install torch"
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        cause, fix = f"CUDA_VISIBLE_DEVICES is {visible!r}", "unset CUDA_VISIBLE_DEVICES"
    else:
        cause = f"torch's CUDA {torch.version.cuda} does not start on driver {driver}"
        fix = "Update the driver, or install the torch build for the CUDA version that nvidia-smi shows."
    return Finding("gpu", "problem", f"{name} is unused: {cause}", fix)
