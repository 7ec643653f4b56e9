"""The model that a job starts from, and how its result is saved."""

from typing import Any

import torch
from transformers import PreTrainedModel

from lmkiln.data.tokens import Tokens
from lmkiln.models.building import fit_vocabulary, load_config, load_model, new_model
from lmkiln.models.lora import add_adapter, save_merged
from lmkiln.models.parameters import start_for_muon
from lmkiln.training.job import Job, Plan


def base_model(job: Job, plan: Plan, tokens: Tokens) -> PreTrainedModel:
    torch.manual_seed(job.train_config.seed)
    if not job.initial_weights:
        return new_model(plan.architecture, plan.config, tokens.vocab_size, job.train_config.dropout)
    model = load_model(job.initial_weights, job.train_config.dropout)
    fit_vocabulary(model, tokens.vocab_size)
    return model


def make_trainable(model: PreTrainedModel, job: Job, plan: Plan, tokens: Tokens) -> None:
    """Comes after the probe, which weights of zero would fool."""
    if job.shape.lora:
        _adapted(model, job, tokens)
    elif plan.optimizer == "muon" and not job.fine_tunes:
        start_for_muon(model)


def save_model(model: PreTrainedModel, weights: dict[str, torch.Tensor], job: Job, plan: Plan, tokens: Tokens) -> None:
    if not job.shape.lora:
        model.save_pretrained(job.out, state_dict=weights)
        return
    # Into a new copy, since the one that trained may be sharded.
    adapted = _adapted(fresh := base_model(job, plan, tokens), job, tokens)
    fresh.load_state_dict(weights, strict=False)
    save_merged(adapted, job.base_name, job.base_revision, job.out)


def _adapted(model: PreTrainedModel, job: Job, tokens: Tokens) -> Any:
    assert job.initial_weights and job.shape.lora
    base = load_config(job.initial_weights)
    # A base model may have a chat's end token in its vocabulary, and never have been taught it.
    untaught = set() if tokens.end_id == getattr(base, "eos_token_id", None) else {tokens.end_id}
    new_tokens = sorted({*range(base.vocab_size, tokens.vocab_size), *untaught})
    return add_adapter(model, job.shape.lora, new_tokens, job.train_config.dropout)
