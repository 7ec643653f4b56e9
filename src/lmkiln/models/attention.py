"""Attention over a forest of shared prefixes, or over plain causal rows, as a transformers attention function."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, PreTrainedModel

from lmkiln.data.micro_batches import Tree

OUR_ATTENTION = "lmkiln"
# Arguments by which a model asks for more than scaled dot products.
UNSUPPORTED = ("softcap", "s_aux", "position_bias", "alibi")
# Beyond this, the scores would take more memory than the rest of the layer.
MOST_KEYS_SPELLED_OUT = 1024
NOT_CUDNN = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    tree: Tree | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, tokens, size], and gives [batch, tokens, heads, size]."""
    if asked := [name for name in UNSUPPORTED if options.get(name) is not None]:
        raise NotImplementedError(f"its attention uses {asked[0]}")
    # Norms and rotations in fp32 leave queries and keys wider than the values.
    query, key, tokens = query.to(value.dtype), key.to(value.dtype), query.shape[:3:2]
    if tree is None:
        visible = _row_window(query.shape[2], sliding_window, query.device)
    else:
        visible = _tree_window(tree, sliding_window)
        query = query[0].unflatten(1, (len(tree.ancestors), -1)).transpose(0, 1)
        key, value = _with_ancestors(key, tree), _with_ancestors(value, tree)
    output = _dot_products(query, key, value, visible, dropout, scaling or query.shape[-1] ** -0.5)
    return output.transpose(1, 2).reshape(*tokens, query.shape[1], -1), None


AttentionInterface.register(OUR_ATTENTION, attend)


def get_attention(model: PreTrainedModel) -> str:
    return model.config._attn_implementation


def set_attention(model: PreTrainedModel, name: str) -> None:
    # set_attn_implementation reads the model's source to guess whether it may. The probe finds out by trying.
    model.config._attn_implementation = name


@contextmanager
def attention(model: PreTrainedModel, name: str) -> Iterator[None]:
    before = get_attention(model)
    set_attention(model, name)
    try:
        yield
    finally:
        set_attention(model, before)


def _dot_products(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    visible: torch.Tensor | None,
    dropout: float,
    scale: float,
) -> torch.Tensor:
    """Without `visible`, it is causal."""
    groups, length = query.shape[1] // key.shape[1], key.shape[2]
    # Only the fused causal kernels on a GPU take shared keys as they are.
    if groups > 1 and (visible is not None or not query.is_cuda):
        key, value, groups = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1), 1
    if query.device.type != "cpu" or query.dtype != torch.bfloat16 or length > MOST_KEYS_SPELLED_OUT:
        # cuDNN plans anew for each shape, which takes longer than a step, and every forest has its own.
        with sdpa_kernel(NOT_CUDNN) if visible is not None and query.is_cuda else nullcontext():
            return F.scaled_dot_product_attention(
                query, key, value, visible, dropout, is_causal=visible is None, scale=scale, enable_gqa=groups > 1
            )
    # torch's fused CPU kernel makes little use of bf16 units. Plain matrix products are over twice as fast.
    if visible is None:
        visible = torch.ones(length, length, dtype=torch.bool).tril()
    hidden = torch.zeros_like(visible, dtype=query.dtype).masked_fill_(~visible, -torch.inf)
    scores = ((query * scale).contiguous() @ key.contiguous().mT).add_(hidden)
    return F.dropout(scores.softmax(-1), dropout) @ value.contiguous()


def _with_ancestors(states: torch.Tensor, tree: Tree) -> torch.Tensor:
    """[1, heads, tokens, size] to [blocks, heads, ancestors + block size, size]."""
    _, heads, tokens, size = states.shape
    flat = states[0].transpose(0, 1).reshape(tokens, heads * size)
    # As an embedding, because its backward pass sums repeated rows without racing.
    joined = torch.cat([F.embedding(tree.ancestors, flat), flat.unflatten(0, (len(tree.ancestors), -1))], dim=1)
    return joined.unflatten(2, (heads, size)).transpose(1, 2)


def _tree_window(tree: Tree, window: int | None) -> torch.Tensor:
    if window is None:
        return tree.visible
    own = tree.positions.view(len(tree.ancestors), -1)
    keys = torch.cat([tree.positions[0, tree.ancestors], own], dim=1)
    return tree.visible & (own[:, None, :, None] - keys[:, None, None, :] < window)


def _row_window(length: int, window: int | None, device: torch.device) -> torch.Tensor | None:
    if window is None or window >= length:
        return None
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - window)
