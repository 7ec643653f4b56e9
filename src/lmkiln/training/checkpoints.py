"""A checkpoint is an artifact under its training key and step. It is the same for any number of ranks."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lmkiln.runtime.errors import KilnError
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.opening import open_store
from lmkiln.training.checkpoint_store import CHECKPOINT, CheckpointStore, checkpoint_key, checkpoint_keys
from lmkiln.training.distributed import own_part, own_part_of, whole
from lmkiln.training.job import Event
from lmkiln.training.trainer import Trainer

CHECKPOINT_FORMAT = 1
Weights = dict[str, torch.Tensor]


@dataclass
class TrainState:
    """How far a run has come. The order of the data and the rate follow from the step."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0
    best_step: int = 0
    best_loss: float | None = None
    scores_since_best: int = 0
    history: list[Event] = field(default_factory=list)


def copy_weights(trainer: Trainer) -> Weights:
    return _gather(trainer, _trained(trainer), copy=True)


def save_checkpoint(trainer: Trainer, standing: TrainState, best: Weights, keeper: CheckpointStore) -> None:
    state = _gather(trainer, _live_state(trainer), copy=False)

    def write(out: Path) -> Counts:
        save_file(state, out / "state.safetensors")
        if standing.best_step != standing.step:
            save_file(best, out / "best.safetensors")
        return {"format": CHECKPOINT_FORMAT, "standing": asdict(standing)}

    if trainer.ranks.is_first:
        key, inputs = checkpoint_key(trainer.job.key, standing.step), {"training": trainer.job.key}
        keeper.keep(open_store().local.find_or_build(CHECKPOINT, key, inputs, write))


@torch.no_grad()
def resume(trainer: Trainer) -> tuple[TrainState, Weights]:
    """Without a checkpoint, the run stands at its start."""
    if not (checkpoint := _newest_checkpoint(trainer)):
        return TrainState(), {}
    if checkpoint.counts["format"] > CHECKPOINT_FORMAT:
        raise KilnError(f"{checkpoint.path} was written by a newer lmkiln. Upgrade to resume from it.")
    with safe_open(checkpoint.path / "state.safetensors", "pt") as saved:
        for name, tensor in _live_state(trainer).items():
            own_part(tensor).copy_(own_part_of(saved.get_tensor(name), tensor))
    standing = TrainState(**checkpoint.counts["standing"])
    if standing.best_step == standing.step:
        return standing, copy_weights(trainer)
    return standing, load_file(checkpoint.path / "best.safetensors") if trainer.ranks.is_first else {}


def _newest_checkpoint(trainer: Trainer) -> Artifact | None:
    """The newest that is whole on every host."""
    ranks, store = trainer.ranks, open_store()
    for key in reversed(ranks.from_first(checkpoint_keys(trainer.job.key) if ranks.is_first else None)):
        # The first looks first, since that also finishes an upload which was cut.
        found = store.find(CHECKPOINT, key) if ranks.is_first else None
        if ranks.from_first(found is not None):
            found = found or store.find(CHECKPOINT, key)
            if all(ranks.from_each(found is not None)):
                return found
    return None


def _trained(trainer: Trainer) -> Weights:
    return {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}


def _live_state(trainer: Trainer) -> Weights:
    state = {"loss_scale": trainer.loss_scale}
    for name, weight in _trained(trainer).items():
        state[f"weight/{name}"] = weight
        state |= {f"{kind}/{name}": tensor for kind, tensor in trainer.optimizer.state[weight].items()}
    return state


def _gather(trainer: Trainer, tensors: Weights, copy: bool) -> Weights:
    """Every rank takes part, and the first keeps the result."""
    gathered = ((name, whole(tensor.detach())) for name, tensor in tensors.items())
    return {name: tensor.to("cpu", copy=copy).contiguous() for name, tensor in gathered if trainer.ranks.is_first}
