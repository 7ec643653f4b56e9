"""Which kind of device a model runs on."""

import torch

from lmkiln.errors import KilnError


def choose_device(asked: str = "auto") -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if asked == "auto":
        return torch.device(next(kind for kind, there in present.items() if there))
    if not present[asked]:
        raise KilnError(f"train.device is {asked}, but torch {torch.__version__} finds none. Set train.device=auto.")
    return torch.device(asked)
