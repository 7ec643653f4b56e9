"""How the model is trained."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lmkiln.recipe.section import Section

Percent = Annotated[str, Field(pattern=r"^\d+(\.\d+)?%$")]


class TrainConfig(Section):
    """The settings that decide which model comes out."""

    # Unset, these two stay out of the cache keys, which were made without them.
    objective: str | None = Field(None, exclude_if=lambda name: name is None)
    """next_token, dpo or kto. By default dpo for pairs of answers, kto for chats with a label, and else next_token."""
    beta: PositiveFloat | None = Field(None, exclude_if=lambda beta: beta is None)
    """For dpo and kto: the higher, the closer the model stays to its base. By default 0.1."""
    epochs: PositiveFloat | None = None
    """Passes over the training split."""
    steps: PositiveInt | None = None
    """Optimizer steps, in place of epochs."""
    minutes: PositiveFloat | None = None
    """Time to train for, but for four epochs at most. A timed probe turns it into steps before training starts."""
    batch_size: PositiveInt | None = None
    """Examples (pairs for dpo; for plain text, rows of context_length) in an optimizer step, over all devices."""
    optimizer: Literal["adamw", "muon"] | None = None
    """By default muon from scratch and adamw for fine-tuning. Muon leaves embeddings, head and vectors to AdamW."""
    lr: PositiveFloat | None = None
    """The peak learning rate."""
    weight_decay: NonNegativeFloat | None = None
    """Decay of the matrices. Vectors and embeddings have none."""
    warmup: NonNegativeInt | Percent | None = None
    """Steps over which the rate rises, or a share of the run such as "10%"."""
    schedule: Literal["cosine", "linear", "wind_down"] | None = None
    """How the rate falls after the warm-up. wind_down holds it, then falls in a line."""
    final_lr_fraction: float = Field(0, ge=0, le=1)
    """The last rate, as a share of the peak."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    dropout: float = Field(0, ge=0, lt=1)
    """Every dropout rate of the model."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision of the arithmetic. auto is bf16 where the device has units for it."""
    weight_precision: Literal["fp32", "bf16"] = "fp32"
    """The precision in which weights and optimizer state are kept."""
    seed: NonNegativeInt = 0
    """Seeds the initial weights and the order of the examples."""
    evaluate_every: PositiveInt | None = None
    """Steps between held-out scores and samples."""
    patience: PositiveInt | None = None
    """Stop after this many held-out scores in a row without a new best."""


class Execution(Section):
    """The settings that change only speed or place. They are in no cache key."""

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """auto takes CUDA, else MPS, else the CPU."""
    processes: PositiveInt | Literal["auto"] = "auto"
    """Ranks on this host. auto is one for each GPU."""
    hosts: PositiveInt = 1
    """Machines that train together. Each runs the same command, against one shared store."""
    first_host: str | None = Field(default=None, pattern=r"^[\w.-]+:\d{1,5}$")
    """Where they meet: an ADDRESS:PORT of the one that is to track and register the run."""
    sharding: Literal["ddp", "fsdp"] = "ddp"
    """With several ranks: ddp copies the model to each, fsdp splits it among them."""
    micro_batch_tokens: PositiveInt | None = None
    """The most tokens in one forward pass. By default suits the model and the device's memory."""
    compile: bool | Literal["auto"] = "auto"
    """Use torch.compile. auto does when the run is long enough to repay it and a compiler is there."""
    kernels: Literal["standard", "fused", "graphed"] = "standard"
    """fused compiles any data, with flex attention, and graphed adds CUDA graphs. Neither has run on a GPU yet."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """Compute activations again in the backward pass, to save memory. auto does when they would not fit."""
    memory_gb: PositiveFloat | None = None
    """The memory that each rank may train in, in GB. By default all that its device has."""
    checkpoint_every: PositiveInt = 500
    """Steps between checkpoints. One is also written at least every 10 minutes."""


class Training(TrainConfig, Execution):
    @model_validator(mode="after")
    def _has_one_horizon(self) -> Self:
        if sum(value is not None for value in (self.epochs, self.steps, self.minutes)) > 1:
            raise ValueError("Give only one of epochs, steps and minutes.")
        return self

    @model_validator(mode="after")
    def _kernels_are_compiled(self) -> Self:
        if self.kernels != "standard" and not self.compile:
            raise ValueError(f"kernels={self.kernels} needs the compiler. Remove it, or remove compile=false.")
        return self

    @model_validator(mode="after")
    def _hosts_can_meet(self) -> Self:
        if self.hosts > 1 and not self.first_host:
            raise ValueError("Several hosts need a place to meet. Set first_host to an ADDRESS:PORT of one of them.")
        if self.first_host and not 0 < int(self.first_host.partition(":")[2]) < 2**16:
            raise ValueError("The port of first_host must be from 1 to 65535.")
        return self
