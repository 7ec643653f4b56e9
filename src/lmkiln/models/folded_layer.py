"""The default architecture's layer, written so that the compiler makes fewer passes over the activations.

A norm's gain is folded into the matrices that follow it, so its gradient comes from theirs and needs no pass of its
own. Matrices that read the same input are joined. The weights stay where transformers keeps them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from lmkiln.models.attention import attend


def fold_layers(model: PreTrainedModel) -> None:
    """Leaves alone any other kind of layer, and one with biases or adapters."""
    for layer in (module for module in model.modules() if type(module) is Qwen3DecoderLayer):
        projections = [part for name, part in layer.named_modules() if name.endswith("_proj")]
        if all(type(part) is torch.nn.Linear and part.bias is None for part in projections):
            layer.__class__ = FoldedLayer


class FoldedLayer(Qwen3DecoderLayer):
    def forward(self, hidden_states: torch.Tensor, **options: Any) -> torch.Tensor:
        if not self.training:
            return super().forward(hidden_states, **options)
        hidden = hidden_states + self._attention(hidden_states, **options)
        gate, up = _projections(hidden, self.post_attention_layernorm, [self.mlp.gate_proj, self.mlp.up_proj])
        return hidden + self.mlp.down_proj(self.mlp.act_fn(gate) * up)

    def _attention(
        self, hidden: torch.Tensor, position_embeddings: tuple[torch.Tensor, ...], tree: Any = None, **_: Any
    ) -> torch.Tensor:
        own = self.self_attn
        projected = _projections(hidden, self.input_layernorm, [own.q_proj, own.k_proj, own.v_proj])
        query, key, value = (states.unflatten(-1, (-1, own.head_dim)) for states in projected)
        query = _rotated(_unit(query, own.q_norm) * own.q_norm.weight, *position_embeddings)
        key = _rotated(_unit(key, own.k_norm) * own.k_norm.weight, *position_embeddings)
        query, key, value = (states.transpose(1, 2) for states in (query, key, value))
        output, _weights = attend(
            own, query, key, value, None, own.attention_dropout, own.scaling, own.sliding_window, tree
        )
        return own.o_proj(output.flatten(2))


def _unit(states: torch.Tensor, norm: Any) -> torch.Tensor:
    """The norm without its gain."""
    wide = states.float()
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.variance_epsilon)


def _projections(hidden: torch.Tensor, norm: Any, readers: list[torch.nn.Linear]) -> tuple[torch.Tensor, ...]:
    weight = torch.cat([reader.weight for reader in readers]) * norm.weight
    return F.linear(_unit(hidden, norm).to(weight.dtype), weight).split([each.out_features for each in readers], -1)


def _rotated(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Swapping the halves by a flip is only an index to the compiler, where cutting and joining them is a copy."""
    size = states.shape[-1]
    sign = (torch.arange(size, device=states.device) >= size // 2) * 2 - 1
    swapped = states.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return states * cos[:, :, None] + swapped * (sin * sign)[:, :, None]
