"""A model, its optimizer, and one optimizer step. Nothing in a step waits for a GPU, but fp16's check for overflow."""

import re
import shutil
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch

from lmkiln.data.batching import TrainingSet
from lmkiln.data.micro_batches import Batch, FewShapes, Layout
from lmkiln.data.mixing import training_set
from lmkiln.data.tokens import Tokens
from lmkiln.models.devices import DTYPES, Hardware
from lmkiln.models.folded_layer import fold_layers
from lmkiln.models.kernels import compile_layers, fuse_activations, narrow_residual_stream, spare_tied_gradient
from lmkiln.models.lora import spare_input_casts
from lmkiln.models.loss import SummedLoss
from lmkiln.models.parameters import flops_per_token, parameter_roles, start_for_muon
from lmkiln.models.probe import loss_and_gradient, require_agreement
from lmkiln.runtime.errors import KilnError
from lmkiln.training.distributed import Ranks, whole
from lmkiln.training.initialisation import agreed_obstacle, base_model, make_trainable
from lmkiln.training.job import Job, Plan
from lmkiln.training.memory import Workload, fitting_passes, require_room
from lmkiln.training.objectives import OBJECTIVES, Feedback
from lmkiln.training.optimizer import Optimizer, rate_share
from lmkiln.training.preferences import ForwardPasses, PreferenceSet, PreferenceStep

# Runs shorter than this, in seconds, would not win back the time that compiling takes.
COMPILE_FROM = {"cpu": 120, "cuda": 30}


def should_compile(job: Job, hardware: Hardware, one_shape: bool, expected_seconds: float) -> bool:
    """Unasked, only rows of one shape are compiled. A forest's size varies, and gains too little for that cost."""
    if job.scores_reference:
        return False
    if job.execution.kernels != "standard":
        return True
    if job.execution.compile != "auto":
        return job.execution.compile
    kind = hardware.device.type
    return one_shape and kind in COMPILE_FROM and expected_seconds >= COMPILE_FROM[kind] and has_compiler(kind)


def has_compiler(kind: str) -> bool:
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    compiler = shutil.which("clang++" if sys.platform == "darwin" else "g++")
    return bool(headers and compiler and (kind == "cpu" or find_spec("triton")))


def expected_seconds(
    job: Job, plan: Plan, data: TrainingSet, layout: Layout, flops: float, hardware: Hardware
) -> float:
    """`flops` are those of one token."""
    examples = data.step(0, plan.batch_size, job.train_config.seed)
    computed = sum(batch.ids.numel() for batch in layout.micro_batches(examples))
    return plan.steps * computed * flops / hardware.usual_flops


@dataclass(frozen=True)
class Work:
    """This rank's passes of one step, and the counts of the whole step."""

    index: int
    batches: list[Batch]
    count: int
    """What the loss is the mean over: the tokens that are learned, or with preferences the examples."""
    tokens: int
    preferences: PreferenceStep | None = None


class Trainer:
    def __init__(self, job: Job, plan: Plan, tokens: Tokens, ranks: Ranks) -> None:
        self.job, self.plan, self.ranks = job, plan, ranks
        self.objective = OBJECTIVES[plan.objective]
        self.hardware = Hardware(ranks.device, ranks.count)
        self.data = training_set(tokens, plan.context_length)
        require_room(workload := Workload.of(job, plan, self.data, self.hardware))
        self.hardware.limit_memory(job.execution.memory_gb)
        self.model = base_model(job, plan, tokens, ranks)
        self.obstacle = agreed_obstacle(self.model, self.data.longest, ranks)
        make_trainable(self.model, job, tokens)
        if hasattr(self.model.get_output_embeddings(), "lora_A"):
            self.obstacle = "its head has an adapter"
        self.loss = SummedLoss(self.model, fast=not self.obstacle, dtype=DTYPES[plan.precision])
        self.passes = fitting_passes(replace(workload, fast=self.loss.fast), job.halvings)
        self.layout = self.loss.layout(tokens.prompted, self.passes.tokens, self.data.together)
        # Scoring runs uncompiled, so only the passes that learn may be laid out for other kernels.
        self.forward = self.learning = ForwardPasses(self.loss, self.layout, ranks)
        self.fused = self.loss.fast and job.execution.kernels != "standard"
        self.flops_per_token = flops_per_token(self.model, attended=self.data.longest)
        self.expected_seconds = expected_seconds(job, plan, self.data, self.layout, self.flops_per_token, self.hardware)
        self.compiled = should_compile(
            job, self.hardware, self.loss.fast and not tokens.prompted, self.expected_seconds
        )
        weight_type = DTYPES[job.train_config.weight_precision]
        if not ranks.shards(job.execution.sharding):
            ranks.settle(self.model, weight_type)
        self._speed_up()
        if self.compiled:
            self._compile()
        # After the probes, which weights of zero would fool.
        if plan.optimizer == "muon" and not job.fine_tunes:
            start_for_muon(self.model)
        self.wrapped = ranks.wrap(self.loss.train(), job.execution.sharding, weight_type)
        if job.scores_reference:
            return
        self.preferences = PreferenceSet(job, plan, self.data, "train") if self.objective.learns_from else None
        self.optimizer = Optimizer(parameter_roles(self.model), plan, pretrained=job.fine_tunes)
        # fp16 has too little range for small gradients, so its loss is scaled up as far as they stay finite.
        self.loss_scale = torch.tensor(2.0**16 if plan.precision == "fp16" else 1.0, device=ranks.device)

    def prepare(self, index: int) -> Work:
        numbers = self.data.numbers(index, self.plan.batch_size, self.job.train_config.seed)
        examples = self.data.examples(numbers)
        batches, tokens = self.learning.batches(examples), int(examples.lengths.sum())
        if not self.preferences:
            return Work(index, batches, examples.supervised, tokens)
        return Work(index, batches, len(examples), tokens, self.preferences.step(numbers, self.forward))

    def step(self, work: Work, after_pass: Callable[[float], None] = lambda share: None) -> torch.Tensor:
        """Gives this rank's share of the step's mean loss, and of the gradient's norm."""
        loss, norm = self._finite_gradients(work, after_pass)
        self.optimizer.rate_share = rate_share(self.plan, work.index, self.job.train_config.final_lr_fraction)
        self._update(work.index, norm)
        return torch.stack([loss, norm / self.ranks.count])

    def _finite_gradients(self, work: Work, after_pass: Callable[[float], None]) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss and the gradient's norm. A step that overflows fp16 is not skipped, but redone at half the scale."""
        is_scaled = self.plan.precision == "fp16"
        while not is_scaled or self.loss_scale >= 1:
            loss, norm = self._accumulate_gradients(work, after_pass), self._gradient_norm()
            if not is_scaled or norm.isfinite():
                return loss, norm
            self.loss_scale /= 2
        raise KilnError(
            f"Step {work.index + 1} overflows fp16 at every loss scale, so training stopped. "
            f"Set train.precision=fp32, or try a train.lr under {self.plan.lr:g}."
        )

    def _accumulate_gradients(self, work: Work, after_pass: Callable[[float], None]) -> torch.Tensor:
        if self.job.train_config.dropout or self.job.shape.config:
            # Dropout then depends on the step alone, so no generator's state needs saving.
            torch.manual_seed(hash((self.job.train_config.seed, work.index, self.ranks.rank)))
        self._clear_gradients()
        feedback = work.preferences.with_kl(self.forward) if work.preferences else None
        total = torch.zeros((), device=self.ranks.device)
        for number, batch in enumerate(work.batches, 1):
            if self.fused:
                torch.compiler.cudagraph_mark_step_begin()
            with self.ranks.accumulating(self.wrapped, more_follow=number < len(work.batches)):
                loss = self._summed_loss(batch, feedback) / max(work.count, 1)
                # The ranks' gradients are averaged, and we want their sum.
                (loss * (self.loss_scale * self.ranks.count)).backward()
            total += loss.detach()
            after_pass(number / len(work.batches))
        return total

    def _summed_loss(self, batch: Batch, feedback: Feedback | None) -> torch.Tensor:
        losses, together = self.objective.losses, self.data.together
        if not feedback:
            return losses(-self.wrapped(batch), None)
        return self.wrapped(batch, lambda log_probs: together * losses(log_probs, feedback.of(batch.members)).sum())

    def _gradient_norm(self) -> torch.Tensor:
        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        return (
            whole(torch.nn.utils.get_total_norm(gradients, foreach=self.ranks.device.type != "mps")).float()
            / self.loss_scale
        )

    def _update(self, index: int, norm: torch.Tensor) -> None:
        clip = self.job.train_config.clip
        self.optimizer.step(self.loss_scale * (norm / clip).clamp_min(1) if clip else self.loss_scale)
        if self.plan.precision == "fp16" and index % 1000 == 999:
            self.loss_scale *= 2

    def _speed_up(self) -> None:
        fuse_activations(self.model)
        if self.job.train_config.weight_precision == "fp32":
            spare_input_casts(self.model)
        if self.loss.fast and self.plan.precision == "bf16" and not self.job.fine_tunes:
            narrow_residual_stream(self.model, torch.bfloat16)
        if self.ranks.device.type == "cpu" and self.ranks.count == 1 and not self.job.shape.lora:
            spare_tied_gradient(self.model)
        if self.passes.recompute:
            if not self.model.supports_gradient_checkpointing:
                raise KilnError(
                    f"{self.plan.architecture} has no activation checkpointing. Unset train.activation_checkpointing."
                )
            self.model.activation_checkpointing_enable({"use_reentrant": False})

    def _compile(self) -> None:
        """The first pass of the run is taken before and after, and must come out the same."""
        config, kernels = self.job.train_config, self.job.execution.kernels
        has_dropout = config.dropout or any(re.search("dropout|pdrop", name) for name in self.job.shape.config)
        can_compare = self.loss.fast and not has_dropout and not self.ranks.shards(self.job.execution.sharding)
        examples = self.data.step(0, self.plan.batch_size, config.seed)
        plain = loss_and_gradient(self.loss.train(), self.forward.batches(examples)[0]) if can_compare else None
        if self.fused:
            self._fuse(flex=self.ranks.device.type == "cuda" and not has_dropout)
        if self.loss.fast:
            fold_layers(self.model)
        compile_layers(self.model, self.data.tokens.prompted and not self.fused, self.fused and kernels == "graphed")
        if plain:
            require_agreement(plain, loss_and_gradient(self.loss, self.learning.batches(examples)[0]))

    def _fuse(self, flex: bool) -> None:
        """Flex attention has a backward pass only on a GPU, and no dropout."""
        self.learning = replace(
            self.forward, layout=replace(self.layout, few_shapes=FewShapes(self.data.longest, flex))
        )
        self.loss.fuse_head()
        if self.plan.precision == "bf16" and self.job.fine_tunes:
            narrow_residual_stream(self.model, torch.bfloat16)

    def _clear_gradients(self) -> None:
        """A CUDA graph writes each pass's gradients to the same place, so they are added to tensors of our own."""
        is_graphed = self.job.execution.kernels == "graphed"
        self.optimizer.zero_grad(set_to_none=not is_graphed)
        for weight in self.model.parameters() if is_graphed else []:
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
