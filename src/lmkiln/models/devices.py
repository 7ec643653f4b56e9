"""Which device a model runs on, and what that device can do."""

import math
import re
import resource
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil
import torch

from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import counted

CPU = torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
# Dense 16-bit TFLOP/s from the makers' data sheets. The first name that matches counts.
PEAK_TERAFLOPS = {
    "B200": 2250, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312,
    "L40S": 362, "L40": 181, "L4": 121, "V100": 125, "T4": 65, "RTX 4090": 165, "RTX 3090": 71,
}  # fmt: skip


def cpu_bf16_units() -> Literal["amx", "avx512"] | None:
    return "amx" if torch.cpu._is_amx_tile_supported() else "avx512" if torch.cpu._is_avx512_bf16_supported() else None


def choose_device(asked: str = "auto") -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if asked == "auto":
        return torch.device(next(kind for kind, there in present.items() if there))
    if not present[asked]:
        raise KilnError(f"train.device is {asked}, but torch {torch.__version__} finds none. Set train.device=auto.")
    return torch.device(asked)


def require_kernels(gpu: torch.device) -> None:
    """torch calls a GPU available even if it was built for other generations. Only running a kernel shows that."""
    try:
        torch.ones(1, device=gpu).add(1).item()
    except RuntimeError as error:
        # CUDA's words, and ROCm's.
        if not re.search("no kernel image|invalid device function", str(error)):
            raise
        major, minor = torch.cuda.get_device_capability(gpu)
        raise KilnError(
            f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(gpu)} (sm_{major}{minor}), "
            f"only for {', '.join(torch.cuda.get_arch_list())}.\n"
            "Install a build of torch for this GPU's generation, or set train.device=cpu."
        ) from error


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    ranks: int = 1

    @property
    def name(self) -> str:
        if self.device.type == "cpu":
            each = f"CPU ({counted(torch.get_num_threads(), 'thread')})"
        else:
            each = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "Apple GPU"
        return f"{self.ranks} x {each}" if self.ranks > 1 else each

    @property
    def best_precision(self) -> Literal["fp32", "bf16", "fp16"]:
        if self.device.type == "cuda":
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        # Without units for it, bf16 is slower than fp32.
        return "bf16" if self.device.type == "cpu" and cpu_bf16_units() else "fp32"

    @property
    def peak_flops(self) -> float | None:
        known = (rate for name, rate in PEAK_TERAFLOPS.items() if self.device.type == "cuda" and name in self.name)
        return next((rate * 1e12 * self.ranks for rate in known), None)

    @property
    def usual_flops(self) -> float:
        """A guess at the training rate. It is not measured, so that one machine always gets the same defaults."""
        if self.peak_flops:
            return 0.4 * self.peak_flops
        per_thread = 120e9 if self.best_precision == "bf16" else 35e9
        return self.ranks * {"cuda": 20e12, "mps": 1e12, "cpu": per_thread * torch.get_num_threads()}[self.device.type]

    @property
    def free_memory(self) -> float:
        """Only a CUDA device has memory apart from the host's."""
        if self.device.type != "cuda":
            return math.inf
        return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    @property
    def total_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        if self.device.type == "mps":
            return torch.mps.recommended_max_memory()
        limits = (path.read_text().strip() for path in CONTAINER_LIMITS if path.exists())
        return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])

    def limit_memory(self, gigabytes: float | None) -> None:
        """Only CUDA's allocator can be held to it."""
        if gigabytes and self.device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(min(1.0, gigabytes * 1e9 / self.total_memory))

    def peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        if self.device.type == "mps":
            return torch.mps.driver_allocated_memory()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
