"""The model that a job starts from, and how its result is saved."""

import math
from typing import Any

import torch
from transformers import PreTrainedModel

from lmkiln.data.tokens import Tokens
from lmkiln.models.building import fit_vocabulary, load_as_stored, load_config, load_model, new_model
from lmkiln.models.frozen import quantize_nf4, thaw
from lmkiln.models.lora import add_adapter, save_merged
from lmkiln.models.probe import fast_path_obstacle
from lmkiln.models.weight_files import Rounding, cast_like, round_stochastically, round_to_nearest
from lmkiln.training.distributed import Ranks
from lmkiln.training.job import Job, Plan


def base_model(job: Job, plan: Plan, tokens: Tokens, ranks: Ranks) -> PreTrainedModel:
    """One that is to be sharded is never whole on a device. Its files are mapped, or only the first rank makes it."""
    torch.manual_seed(job.train_config.seed)
    dropout, sharded = job.train_config.dropout, ranks.shards(job.execution.sharding)
    if job.initial_weights:
        model = load_model(job.initial_weights, dropout, ranks.device, 0 if sharded or job.shape.quantize else math.inf)
        fit_vocabulary(model, tokens.vocab_size)
        if job.shape.quantize:
            quantize_nf4(model, ranks.device)
        return model
    if sharded and not ranks.is_first:
        with torch.device("meta"):
            return new_model(plan.architecture, plan.config, tokens.vocab_size, dropout)
    model = new_model(plan.architecture, plan.config, tokens.vocab_size, dropout)
    return model if sharded else model.to(ranks.device)


def agreed_obstacle(model: PreTrainedModel, longest: int, ranks: Ranks) -> str | None:
    return ranks.from_first(fast_path_obstacle(model, longest) if ranks.is_first else None)


def make_trainable(model: PreTrainedModel, job: Job, tokens: Tokens) -> None:
    if job.shape.lora:
        _adapted(model, job, tokens)
    elif job.fine_tunes:
        thaw(model)


def save_weights(model: PreTrainedModel, weights: dict[str, torch.Tensor], job: Job) -> None:
    model.save_pretrained(job.out, state_dict=weights)
    if job.initial_weights:
        # As its export has them, which then shares the files.
        cast_like(job.initial_weights, job.out, _rounding(job))


def save_adapted(weights: dict[str, torch.Tensor], job: Job, tokens: Tokens) -> None:
    """Merged into the base as it came, since the model that trained may be sharded or quantized."""
    assert job.initial_weights
    fresh = load_as_stored(job.initial_weights)
    fit_vocabulary(fresh, tokens.vocab_size)
    adapted = _adapted(fresh, job, tokens)
    fresh.load_state_dict(weights, strict=False)
    save_merged(adapted, job.base_name, job.base_revision, job.out, _rounding(job))
    cast_like(job.initial_weights, job.out)


def _rounding(job: Job) -> Rounding:
    """Preferences move most weights by less than 16 bits can show. The nearest value would be the base's again."""
    torch.manual_seed(job.train_config.seed)
    return round_stochastically if job.reference else round_to_nearest


def _adapted(model: PreTrainedModel, job: Job, tokens: Tokens) -> Any:
    assert job.initial_weights and job.shape.lora
    base = load_config(job.initial_weights)
    # A base model may have a chat's end token in its vocabulary, and never have been taught it.
    untaught = set() if tokens.end_id == getattr(base, "eos_token_id", None) else {tokens.end_id}
    new_tokens = sorted({*range(base.vocab_size, tokens.vocab_size), *untaught})
    return add_adapter(model, job.shape.lora, new_tokens, job.train_config.dropout)
