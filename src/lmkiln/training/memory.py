"""The memory that a training needs, counted on a model without weights, and the passes that fit a device."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lmkiln.data.batching import TrainingSet
from lmkiln.models.attention import MOST_KEYS_SPELLED_OUT
from lmkiln.models.building import new_model, stored_skeleton
from lmkiln.models.devices import DTYPES, Hardware
from lmkiln.models.frozen import NF4_BLOCK
from lmkiln.models.kernels import layers
from lmkiln.models.loss import LOGITS_PER_CHUNK
from lmkiln.recipe.model import Lora, Shape
from lmkiln.recipe.training import Execution
from lmkiln.runtime.errors import KilnError
from lmkiln.training.job import Job, Plan

# Beyond these, a larger pass is no faster. Below those, recomputing for the sake of a larger one is.
MOST_TOKENS = {"cpu": 4096, "mps": 8192, "cuda": 65536}
EFFICIENT_TOKENS = {"cpu": 1, "mps": 1, "cuda": 1024}
FEWEST_TOKENS = 256
# Python and its libraries, or CUDA's context and workspaces.
OVERHEAD = {"cpu": 0.6e9, "mps": 0.6e9, "cuda": 1e9}
# Of what the weights leave. The rest is for what the count misses, and for fragments.
SHARE_FOR_ACTIVATIONS = 0.6
# More would not make a CPU faster. Frozen weights have no gradient to add up after each pass, so smaller ones serve.
HOST_ACTIVATIONS, HOST_ACTIVATIONS_WITH_LORA = 2e9, 1e9
NF4_BYTES = 0.5 + 4 / NF4_BLOCK


@dataclass(frozen=True)
class Workload:
    """All that decides how much memory one rank takes, but for the size of a pass."""

    skeleton: PreTrainedModel
    shape: Shape
    precision: str
    weight_precision: str
    longest: int
    step_tokens: float
    """Of one rank."""
    pretrained: bool
    hardware: Hardware
    execution: Execution
    fast: bool = True
    together: int = 1
    """So many examples are never parted: the two of a pair."""

    @classmethod
    def of(cls, job: Job, plan: Plan, data: TrainingSet, hardware: Hardware) -> Self:
        if job.initial_weights:
            skeleton = stored_skeleton(job.initial_weights)
        else:
            with torch.device("meta"):
                skeleton = new_model(plan.architecture, plan.config, data.tokens.vocab_size)
        step_tokens = plan.batch_size * data.tokens.stream_length / len(data) / hardware.ranks
        precisions = plan.precision, job.train_config.weight_precision
        return cls(
            skeleton,
            job.shape,
            *precisions,
            data.longest,
            step_tokens,
            job.fine_tunes,
            hardware,
            job.execution,
            together=data.together,
        )

    @cached_property
    def matrices(self) -> dict[str, torch.Tensor]:
        """Those of the linear layers, without the head."""
        head, modules = self.skeleton.get_output_embeddings(), self.skeleton.named_modules()
        return {
            name: each.weight
            for name, each in modules
            if isinstance(each, torch.nn.Linear | Conv1D) and each is not head
        }

    @cached_property
    def resident_bytes(self) -> float:
        """Weights, and for those that are trained a gradient and the optimizer's two."""
        weights, kept = self.skeleton.num_parameters(), DTYPES[self.weight_precision].itemsize
        # Autocast keeps a narrow copy, and on a CPU the best weights so far are in the same memory.
        each = 4 * kept + 2 * (self.precision != "fp32") + kept * (self.hardware.device.type != "cuda")
        shards = self.hardware.ranks if self.execution.sharding == "fsdp" else 1
        if not (lora := self.shape.lora):
            return weights * each / shards
        endings = tuple(f".{target}" for target in lora.targets or [])
        sides = (sum(matrix.shape) for name, matrix in self.matrices.items() if not endings or name.endswith(endings))
        packed = sum(matrix.numel() for matrix in self.matrices.values()) if self.shape.quantize else 0
        # Experts that peft adapts are kept in fp32.
        experts = 0 if lora.targets else sum(each.numel() for each in self.skeleton.parameters() if each.ndim == 3)
        frozen = (weights - packed - experts) * self.skeleton.dtype.itemsize + 4 * experts
        return packed * NF4_BYTES + (frozen + lora.rank * sum(sides) * each) / shards

    def token_bytes(self, recompute: bool) -> float:
        """What the backward pass needs of each token: most of what enters or leaves a matrix, and the norms' inputs."""
        config, size = self.skeleton.config, DTYPES[self.precision].itemsize
        depth, width = max(1, len(layers(self.skeleton))), config.hidden_size
        through = sum(sum(matrix.shape) for matrix in self.matrices.values()) / depth
        # Experts and recurrent layers have more than their linear layers show.
        layer = size * max(through + 4 * width, 24 * width) + 16 * width
        if self.hardware.device.type == "cpu" and self.precision == "bf16" and self.longest <= MOST_KEYS_SPELLED_OUT:
            layer += size * getattr(config, "num_attention_heads", 0) * self.longest
        kept = depth * 4 * width + 2 * layer if recompute else depth * layer
        return kept + (0 if self.fast else 16 * config.vocab_size)

    def peak_bytes(self, tokens: float, recompute: bool) -> float:
        """An example is never cut, so a pass holds at least the longest."""
        tokens, kind = max(min(tokens, self.step_tokens), self.together * self.longest), self.hardware.device.type
        head = self.skeleton.get_output_embeddings().weight
        logits = min(tokens * len(head), LOGITS_PER_CHUNK[kind]) * (4 if self.precision == "bf16" else 8)
        head_gradients = 0 if self.shape.lora else 6 * head.numel()
        return OVERHEAD[kind] + self.resident_bytes + logits + head_gradients + tokens * self.token_bytes(recompute)

    @property
    def least_bytes(self) -> float:
        return min(self.peak_bytes(1, recompute) for recompute in self.choices)

    @property
    def choices(self) -> list[bool]:
        """Of whether to recompute activations."""
        if (asked := self.execution.activation_checkpointing) != "auto":
            return [asked]
        return [False, True] if self.skeleton.supports_gradient_checkpointing else [False]

    @property
    def capacity(self) -> float:
        if self.execution.memory_gb:
            return self.execution.memory_gb * 1e9
        sharing = self.hardware.ranks / self.execution.hosts if self.hardware.device.type == "cpu" else 1
        return self.hardware.total_memory / sharing


@dataclass(frozen=True)
class Passes:
    tokens: int
    recompute: bool
    peak_bytes: float


def fitting_passes(work: Workload, halvings: int = 0) -> Passes:
    """What the recipe sets stands. Activations are recomputed only where a pass would otherwise be too small."""
    kind = work.hardware.device.type
    room = SHARE_FOR_ACTIVATIONS * (work.capacity - OVERHEAD[kind] - work.resident_bytes)
    wanted = max(work.together * work.longest, min(EFFICIENT_TOKENS[kind], work.step_tokens))
    recompute = work.choices[-1] if wanted * work.token_bytes(False) > room / 2**halvings else work.choices[0]
    if not (tokens := work.execution.micro_batch_tokens):
        if kind != "cuda":
            room = min(room, HOST_ACTIVATIONS_WITH_LORA if work.shape.lora else HOST_ACTIVATIONS)
        fewest = FEWEST_TOKENS if work.peak_bytes(FEWEST_TOKENS, recompute) <= work.capacity else 1
        tokens = min(1 << (int(max(room / work.token_bytes(recompute), fewest)).bit_length() - 1), MOST_TOKENS[kind])
    tokens = max(1, tokens >> halvings)
    # Halving no longer helps once an example is a pass by itself.
    recompute = work.choices[-1] if halvings and tokens < work.longest else recompute
    return Passes(tokens, recompute, work.peak_bytes(tokens, recompute))


def require_room(work: Workload) -> None:
    if work.least_bytes <= work.capacity:
        return
    way_out = next(
        (
            f"With {' '.join(settings)} it needs {gigabytes(lighter.least_bytes)}."
            for settings, lighter in _lighter(work)
            if lighter.least_bytes <= lighter.capacity
        ),
        "No setting makes it fit. Choose a smaller model, or a larger device.",
    )
    limit = "train.memory_gb allows" if work.execution.memory_gb else f"{work.hardware.name} has"
    raise KilnError(
        f"Training these {work.skeleton.num_parameters() / 1e6:,.0f}M parameters needs at least "
        f"{gigabytes(work.least_bytes)} of memory, and {limit} {gigabytes(work.capacity)}"
        f"{' for each rank' if work.hardware.ranks > 1 else ''}.\n{way_out}"
    )


def _lighter(work: Workload) -> Iterator[tuple[list[str], Workload]]:
    """Ever more settings, those that change the model least first. Last of all, examples are cut."""
    settings = []
    if work.execution.activation_checkpointing is False:
        settings.append("train.activation_checkpointing=auto")
        work = replace(work, execution=work.execution.model_copy(update={"activation_checkpointing": "auto"}))
        yield settings, work
    if work.hardware.ranks > 1 and work.execution.sharding != "fsdp":
        settings.append("train.sharding=fsdp")
        work = replace(work, execution=work.execution.model_copy(update={"sharding": "fsdp"}))
        yield settings, work
    if not work.pretrained and work.weight_precision != "bf16":
        settings.append("train.weight_precision=bf16")
        work = replace(work, weight_precision="bf16")
        yield settings, work
    for name, value, spelled in (("lora", Lora(rank=16), "lora.rank=16"), ("quantize", "nf4", "quantize=nf4")):
        if work.pretrained and not getattr(work.shape, name):
            settings.append(f"model.{spelled}")
            work = replace(work, shape=work.shape.model_copy(update={name: value}))
            yield settings, work
    for bits in range((work.longest - 1).bit_length() - 1, 7, -1):
        yield [*settings, f"model.context_length={1 << bits}"], replace(work, longest=1 << bits)


def release_unused() -> None:
    """glibc keeps what is freed, as the training process tells it to, until it is asked."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"
