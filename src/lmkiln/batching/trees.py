"""Examples as a forest of prefixes, in which a token that they share stands once.

In depth-first order a token's descendants are the run of tokens after it. So `a` is an ancestor of `t` exactly when
a <= t < end[a], and all that a block of tokens can see outside itself are the ancestors of its first token.
"""

import numpy as np
import torch

from lmkiln.batching.batch import Batch, Targets, Tree, long_tensor
from lmkiln.batching.examples import Examples

SMALLEST_BLOCK = 32
# Each block copies its ancestors' keys. Blocks grow with the examples, so that the copies stay within this multiple.
MOST_COPIES = 8


def sorted_by_prefix(examples: Examples) -> Examples:
    # Big-endian bytes sort as their numbers do.
    words = np.ascontiguousarray(examples.inputs + 1, dtype=">u4")
    return examples[words.view(f"S{4 * words.shape[1]}").ravel().argsort(kind="stable")]


def unshared_tokens(examples: Examples) -> np.ndarray:
    """Marks the tokens of sorted examples that are not part of a prefix shared with the row above."""
    fresh = examples.inputs >= 0
    fresh[1:] &= np.logical_or.accumulate(examples.inputs[1:] != examples.inputs[:-1], axis=1)
    return fresh


def tree_batch(examples: Examples) -> Batch:
    """Lay out examples that are sorted by prefix."""
    fresh = unshared_tokens(examples)
    rows, depths = np.nonzero(fresh)
    # Each cell's token in the forest: its own if it is fresh, else that of the cell above.
    nodes = np.maximum.accumulate(np.where(fresh, fresh.cumsum().reshape(fresh.shape) - 1, 0), axis=0)
    block = max(SMALLEST_BLOCK, 1 << (fresh.shape[1] // MOST_COPIES).bit_length())
    size = -(-len(rows) // block) * block

    ends = np.arange(1, size + 1)
    present = examples.inputs >= 0
    np.maximum.at(ends, nodes[present], fresh.sum(axis=1).cumsum()[np.nonzero(present)[0]])
    ancestors, visible = _blocks(nodes[rows[::block]], depths[::block], ends, block)

    ids, positions = (
        long_tensor(np.pad(values, (0, size - len(rows))))[None] for values in (examples.inputs[fresh], depths)
    )
    learned = examples.targets >= 0
    tree = Tree(positions, long_tensor(ancestors), torch.from_numpy(visible)[:, None])
    return Batch(ids, Targets.at(nodes[learned], examples.targets[learned]), tree)


def _blocks(paths: np.ndarray, depths: np.ndarray, ends: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray]:
    """From the path to each block's first token: the block's ancestors, and which keys each of its tokens sees."""
    # Attention kernels want a multiple of 16 keys.
    width = -(-max(int(depths.max()), 1) // 16) * 16
    real = np.arange(width) < depths[:, None]
    ancestors = np.where(real, np.pad(paths, ((0, 0), (0, 16)))[:, :width], 0)
    own = np.arange(len(ends)).reshape(-1, block)
    keys = np.hstack([ancestors, own])[:, None]
    key_ends = np.hstack([np.where(real, ends[ancestors], 0), ends[own]])[:, None]
    return ancestors, (keys <= own[..., None]) & (own[..., None] < key_ends)
