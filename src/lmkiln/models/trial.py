"""Tries a model on a few tokens, so that one that cannot serve fails before it is trained and not after."""

import torch
from transformers import GenerationConfig, PreTrainedModel

from lmkiln.models.loss import balance_weight

TOKENS = 8
# Experts take their tokens in groups, whose sizes change the rounding.
TOLERANCE = 1e-4


def try_out(model: PreTrainedModel) -> None:
    """Raises whatever the model does."""
    model.eval()
    if not is_causal(model):
        raise ValueError("its tokens see later ones.")
    ids = _ids(model)[None, :2]
    if balance_weight(model):
        _try_routing(model, ids)
    options = GenerationConfig(max_new_tokens=2, do_sample=False)
    model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=options)
    model.train()


@torch.no_grad()
def is_causal(model: PreTrainedModel) -> bool:
    """Whether the first half of a text is scored the same when the second half changes."""
    ids, half = _ids(model), TOKENS // 2
    rows = torch.stack([ids, torch.cat([ids[:half], ids[:half]])])
    first, second = model(input_ids=rows, use_cache=False).logits[:, :half]
    return not (first - second).norm() > TOLERANCE * first.norm()


@torch.no_grad()
def _try_routing(model: PreTrainedModel, ids: torch.Tensor) -> None:
    try:
        model(input_ids=ids, use_cache=False, output_router_logits=True)
    except IndexError as error:
        raise ValueError("it has too few layers for any of them to route tokens to experts.") from error


def _ids(model: PreTrainedModel) -> torch.Tensor:
    return torch.arange(TOKENS, device=model.device) % model.config.get_text_config().vocab_size
