"""Decides whether the fast path is right for a model, by comparing it with the model's own forward pass."""

import numpy as np
import torch
from transformers import PreTrainedModel

from lmkiln.data.batching import Examples
from lmkiln.data.micro_batches import sorted_by_prefix, tree_batch
from lmkiln.models.attention import OUR_ATTENTION, attention
from lmkiln.models.frozen import FrozenLinear
from lmkiln.models.kernels import quick_fp32
from lmkiln.models.loss import balance_weight, hidden_states, row_multiple

TOLERANCE = 1e-3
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
        return "it caps or scales its logits"
    (first, _), (second, _) = passes
    # In the tree, the second example has only what it does not share with the first.
    own = torch.cat([first, second[len(first) + len(second) - len(ours) :]])
    close = ((ours - own).norm(dim=1) <= TOLERANCE * own.norm(dim=1)).all()
    return None if close else "its tokens see each other by more than attention and positions"


def _own_pass(model: PreTrainedModel, ids: np.ndarray) -> tuple[torch.Tensor, bool]:
    """What the head is given, and whether its output leaves the model unchanged, even where it is large."""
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
    return seen[0], torch.equal(logits.float(), large.float())
