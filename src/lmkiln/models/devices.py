"""Which kind of device a model runs on."""

import re

import torch

from lmkiln.errors import KilnError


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
