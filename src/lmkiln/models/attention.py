"""Attention over a forest of shared prefixes, or over plain causal rows, as a transformers attention function."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from transformers import AttentionInterface, PreTrainedModel

from lmkiln.data.micro_batches import FLEX_BLOCK, Spans, Tree

OUR_ATTENTION = "lmkiln"
# Arguments by which a model asks for more than scaled dot products.
UNSUPPORTED = ("softcap", "s_aux", "position_bias", "alibi")
# Beyond this, the scores would take more memory than the rest of the layer.
MOST_KEYS_SPELLED_OUT = 1024
# On a CPU, blocks attend in up to this many bands by their depth, each band at least so many ancestors wider.
MOST_BANDS, NARROWEST_BAND = 6, 64
NOT_CUDNN = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class FlexTree(NamedTuple):
    positions: torch.Tensor
    mask: BlockMask


def flex_tree(spans: Spans) -> FlexTree:
    """Which squares have any pair that sees each other, and which only such, follows from the ends of their keys."""
    ends, starts = spans.ends, torch.arange(0, len(spans.ends), FLEX_BLOCK, device=spans.ends.device)
    soonest, latest = ends.view(-1, FLEX_BLOCK).aminmax(dim=1)
    queries = starts[:, None]
    full = (starts < queries) & (soonest >= queries + FLEX_BLOCK)
    partly = (starts <= queries) & (latest > queries) & ~full

    def listed(squares: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        marks = squares[None, None].int()
        return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()

    def sees(batch: Any, head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query < ends[key])

    return FlexTree(spans.positions[0], BlockMask.from_kv_blocks(*listed(partly), *listed(full), FLEX_BLOCK, sees))


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    tree: Tree | FlexTree | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, tokens, size], and gives [batch, tokens, heads, size]."""
    if asked := [name for name in UNSUPPORTED if options.get(name) is not None]:
        raise NotImplementedError(f"its attention uses {asked[0]}")
    # Norms and rotations in fp32 leave queries and keys wider than the values.
    query, key, tokens = query.to(value.dtype), key.to(value.dtype), query.shape[:3:2]
    if isinstance(tree, FlexTree):
        window = _flex_window(tree.positions, sliding_window) if sliding_window else None
        output: Any = flex_attention(query, key, value, window, tree.mask, scaling, enable_gqa=True)
        return output.transpose(1, 2).contiguous(), None
    scale = scaling or query.shape[-1] ** -0.5
    if tree is None:
        window = _row_window(query.shape[2], sliding_window, query.device)
        output = _dot_products(query, key, value, window, dropout, scale)
    else:
        visible = _tree_window(tree, sliding_window)
        query = query[0].unflatten(1, (len(tree.ancestors), -1)).transpose(0, 1)
        if query.is_cpu and not torch.compiler.is_compiling() and tree.ancestors.shape[1] > 2 * NARROWEST_BAND:
            output = _in_bands(query, key, value, visible, dropout, scale, tree)
        else:
            key, value = _with_ancestors(key, tree), _with_ancestors(value, tree)
            output = _dot_products(query, key, value, visible, dropout, scale)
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
    # Only the flash kernel takes shared keys as they are. Given them, torch would spell the scores out instead.
    if groups > 1 and (visible is not None or not _has_flash_kernel(query)):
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


def _has_flash_kernel(query: torch.Tensor) -> bool:
    is_suited = query.is_cuda and query.dtype != torch.float32 and query.shape[-1] <= 256
    return is_suited and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _flex_window(positions: torch.Tensor, window: int) -> Any:
    return lambda score, batch, head, query, key: score.where(positions[query] - positions[key] < window, -torch.inf)


def _in_bands(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    visible: torch.Tensor,
    dropout: float,
    scale: float,
    tree: Tree,
) -> torch.Tensor:
    """Every block has room for the ancestors of the deepest. Most have far fewer, and are spared the rest."""
    (blocks, heads, size, _), room, shared = query.shape, tree.ancestors.shape[1], key.shape[1]
    stride = max(NARROWEST_BAND, 16 * -(-room // (16 * MOST_BANDS)))
    widths = (stride * -(-tree.positions[0, ::size] // stride)).clamp_max(room)
    own, outputs = torch.arange(blocks * size).view(blocks, size), []
    tables = [states[0].transpose(0, 1).flatten(1) for states in (key, value)]
    for width in widths.unique().tolist():
        band = (widths == width).nonzero()[:, 0]
        places = torch.cat([tree.ancestors[band, :width], own[band]], dim=1)
        keys, values = (F.embedding(places, table).unflatten(2, (shared, -1)).transpose(1, 2) for table in tables)
        # Heads that share their keys become further rows of one head, so that no key is copied for each.
        rows = query.index_select(0, band).reshape(len(band), shared, -1, query.shape[3])
        seen = torch.cat([visible[band, ..., :width], visible[band, ..., room:]], -1).repeat(1, 1, heads // shared, 1)
        outputs.append(_dot_products(rows, keys, values, seen, dropout, scale).reshape(len(band), heads, size, -1))
    return torch.cat(outputs).index_select(0, widths.argsort(stable=True).argsort())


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
