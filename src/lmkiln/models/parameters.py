"""The part that each weight plays, which decides how it starts and how it is updated."""

from typing import Literal

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

Role = Literal["matrix", "embedding", "head", "other"]
READS_THE_STREAM = {"q_proj": 1, "k_proj": 1, "v_proj": 1, "gate_proj": 0.5, "up_proj": 0.5}
WRITES_THE_STREAM = ("o_proj", "down_proj", "c_proj")


def parameter_roles(model: PreTrainedModel) -> dict[torch.Tensor, Role]:
    roles: dict[torch.Tensor, Role] = dict.fromkeys(model.parameters(), "other")
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            roles[module.weight] = "matrix"
        elif isinstance(module, torch.nn.Embedding):
            roles[module.weight] = "embedding"
    # An adapter may have wrapped the head.
    for module in model.get_output_embeddings().modules():
        if isinstance(module, torch.nn.Linear):
            roles[module.weight] = "head"
    return roles


@torch.no_grad()
def start_for_muon(model: PreTrainedModel) -> None:
    """Every layer starts as the identity and the head as a uniform guess, so high rates need no warm-up."""
    head = model.get_output_embeddings().weight
    if head is model.get_input_embeddings().weight:
        return
    head.zero_()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Embedding):
            _draw(module.weight, 0.5)
        elif isinstance(module, torch.nn.Linear | Conv1D) and name.endswith(WRITES_THE_STREAM):
            module.weight.zero_()
        elif isinstance(module, torch.nn.Linear) and (scale := READS_THE_STREAM.get(name.rpartition(".")[2])):
            _draw(module.weight, scale * module.in_features**-0.5)


def _draw(weight: torch.Tensor, deviation: float) -> None:
    """On the CPU, so that a seed gives the same model on every device."""
    weight.copy_(torch.empty(weight.shape).normal_(std=deviation))


def flops_per_token(model: PreTrainedModel, attended: float) -> float:
    """Forward and backward, counted as PaLM and nanochat do: 6 for each weight, and the full square of attention."""
    multiplied = (weight for weight, role in parameter_roles(model).items() if role in ("matrix", "head"))
    # A byte of nf4 holds two weights.
    products = sum(
        weight.numel() * (6 if weight.requires_grad else 4 if weight.is_floating_point() else 8)
        for weight in multiplied
    )
    config = model.config
    attends = hasattr(config, "num_attention_heads")
    return products + (12 * config.num_hidden_layers * config.hidden_size * attended if attends else 0)
