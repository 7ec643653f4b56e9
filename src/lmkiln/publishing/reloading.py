"""Loads a model as its users will, and scores it with transformers' own tokenizer and forward pass."""

import math
from pathlib import Path

import torch
from transformers import AutoTokenizer, PreTrainedModel

from lmkiln.evaluation.reference import Reference
from lmkiln.models.building import load_model
from lmkiln.models.loss import row_multiple
from lmkiln.runtime.errors import KilnError, first_line

# Another device rounds in another way.
TOLERANCE = 1e-3
NOT_SENT = "Nothing was published."


def check_reloaded(folder: Path, reference: Reference, name: str) -> None:
    try:
        model, tokenizer = load_model(folder).eval(), AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        rows = tokenizer(list(reference.texts), add_special_tokens=False).input_ids
        losses = [_losses(model, ids[: reference.most_tokens]) for ids in rows if len(ids) > 1]
    except Exception as error:  # damaged files fail in any way
        cause = first_line(error).replace(str(folder), "it").rstrip(".")
        raise KilnError(f"{name} does not load and run: {cause}. {NOT_SENT}") from error
    if not losses:
        raise KilnError(f"{name} has no tokenizer that encodes text. Save the model's own there. {NOT_SENT}")
    if not math.isfinite(loss := torch.cat(losses).mean().item()):
        raise KilnError(f"{name} gives a loss of {loss}, so its weights are broken. {NOT_SENT}")
    if reference.loss is not None and not math.isclose(loss, reference.loss, rel_tol=TOLERANCE, abs_tol=TOLERANCE):
        raise KilnError(
            f"{name} has a loss of {loss:.4f} on text where it had {reference.loss:.4f} when it was "
            f"evaluated, so its files have changed. {NOT_SENT}\nRestore them, or promote another version."
        )


@torch.no_grad()
def _losses(model: PreTrainedModel, ids: list[int]) -> torch.Tensor:
    inputs, targets = ids[:-1], ids[1:]
    padded = torch.tensor([inputs + [0] * (-len(inputs) % row_multiple(model))])
    logits = model(input_ids=padded, use_cache=False).logits[0, : len(inputs)]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="none")
