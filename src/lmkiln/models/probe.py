"""Checks the fast path against the model's own forward pass, and then compiled kernels against the fast path."""

import numpy as np
import torch
from transformers import PreTrainedModel

from lmkiln.data.batching import Examples
from lmkiln.data.micro_batches import Batch, sorted_by_prefix, tree_batch
from lmkiln.models.attention import OUR_ATTENTION, attention
from lmkiln.models.frozen import FrozenLinear
from lmkiln.models.kernels import layers, quick_fp32
from lmkiln.models.loss import SummedLoss, balance_weight, capped, hidden_states, logit_cap, row_multiple
from lmkiln.runtime.errors import KilnError

TOLERANCE = 1e-3
# Two right kernels in 16 bits differ by a few hundredths in a deep model's gradient, and a wrong one by about all.
GRADIENT_TOLERANCE, LOSS_TOLERANCE = 0.25, 0.02
SHORT = 6


@torch.no_grad()
def fast_path_obstacle(model: PreTrainedModel, longest: int) -> str | None:
    """Why the fast path would be wrong on examples of up to this length, or None. The weights must not be zeros."""
    head = model.get_output_embeddings()
    if type(head) not in (torch.nn.Linear, FrozenLinear) or head.bias is not None:
        return "its head is not a plain matrix"
    # What a new convolution passes on can be too faint for the comparison to notice.
    if row_multiple(model) > 1 or any(isinstance(module, torch.nn.Conv1d) for module in model.modules()):
        return "it carries state from token to token"
    if balance_weight(model):
        return "it has a loss that balances its experts"
    was_training = model.training
    model.eval()
    try:
        with quick_fp32(model.device):
            return _compare(model, _branching_examples(head.out_features, max(longest, 2)))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model that cannot take our attention may fail in any way
        return str(error) if isinstance(error, NotImplementedError) else "it needs its own attention"
    finally:
        model.train(was_training)


def _branching_examples(vocabulary: int, longest: int) -> Examples:
    """One of full length, for windows, and a short one that leaves it, for state that leaks to a sibling."""
    long = np.random.default_rng(0).integers(vocabulary, size=longest + 1)
    short = long[: SHORT + 1].copy()
    short[len(short) // 3 :] = (short[len(short) // 3 :] + 1) % vocabulary
    return sorted_by_prefix(Examples.of([(ids, np.ones(len(ids), bool)) for ids in (long, short)]))


def _compare(model: PreTrainedModel, examples: Examples) -> str | None:
    batch = tree_batch(examples).to(model.device)
    with attention(model, OUR_ATTENTION):
        ours = hidden_states(model, batch)[batch.targets.places]
    passes = [_own_pass(model, row[row >= 0]) for row in examples.inputs]
    if not all(keeps_logits for _, keeps_logits in passes):
        return "it scales its logits"
    (first, _), (second, _) = passes
    # In the tree, the second example has only what it does not share with the first.
    own = torch.cat([first, second[len(first) + len(second) - len(ours) :]])
    close = ((ours - own).norm(dim=1) <= TOLERANCE * own.norm(dim=1)).all()
    return None if close else "its tokens see each other by more than attention and positions"


def _own_pass(model: PreTrainedModel, ids: np.ndarray) -> tuple[torch.Tensor, bool]:
    """What the head is given, and whether its output is at most capped by the model, even where it is large."""
    seen: list[torch.Tensor] = []

    def stand_in(hidden: torch.Tensor) -> torch.Tensor:
        seen.append(hidden[0])
        return large.clone()

    head = model.get_output_embeddings()
    large = torch.linspace(-100, 100, head.out_features, device=model.device)[None, None]
    head.forward = stand_in
    try:
        logits = model(
            input_ids=torch.as_tensor(ids, dtype=torch.long, device=model.device)[None], use_cache=False
        ).logits
    finally:
        del head.forward
    return seen[0], torch.allclose(logits.float(), capped(large, logit_cap(model)))


def loss_and_gradient(loss: SummedLoss, batch: Batch) -> tuple[float, torch.Tensor]:
    """The gradient is that of the first layer with trained weights, which all later ones have a part in."""
    trained = ([each for each in part.parameters() if each.requires_grad] for part in (*layers(loss.model), loss))
    mean = loss(batch) / max(1, len(batch.targets.ids))
    # Scaled, so that fp16 does not round it to zero.
    gradients = torch.autograd.grad(256 * mean, next(filter(None, trained)), materialize_grads=True)
    return mean.item(), torch.cat([each.float().flatten() for each in gradients])


def require_agreement(plain: tuple[float, torch.Tensor], compiled: tuple[float, torch.Tensor]) -> None:
    """Where even the plain kernels overflow, the step itself deals with that."""
    if not plain[1].isfinite().all():
        return
    apart = ((compiled[1] - plain[1]).norm() / plain[1].norm().clamp_min(1e-30)).item()
    if not (apart <= GRADIENT_TOLERANCE and abs(compiled[0] - plain[0]) <= LOSS_TOLERANCE * max(1, plain[0])):
        raise KilnError(
            f"Compiled, this model has a loss of {compiled[0]:.4f} where it had {plain[0]:.4f}, and its gradient "
            f"differs by {apart:.0%}, so it was not trained.\nSet train.kernels=standard and train.compile=false."
        )
