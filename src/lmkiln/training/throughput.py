"""What a training says of itself before its first step, how fast it goes, and how long it has left."""

import time

from lmkiln.models.frozen import weight_count
from lmkiln.runtime.formatting import counted, spoken_duration
from lmkiln.training.job import Events
from lmkiln.training.memory import gigabytes
from lmkiln.training.trainer import Trainer

SETTLED_AFTER_SECONDS = 5
# They allocate memory and compile.
UNTIMED_PASSES = 3
LONG_RUN_SECONDS = 3600
WAYS_TO_SHORTEN = "To shorten it, set train.minutes=30, or fewer train.epochs or train.steps, or use a GPU."


class Throughput:
    def __init__(self, events: Events, steps: int, seconds_before: float) -> None:
        self.events, self.steps = events, steps
        self.started = time.monotonic() - seconds_before
        self.passes = 0
        self.origin = (0.0, 0.0)
        self.last_told = 0.0
        self.has_announced = False

    def reached(self, step: float) -> None:
        now = time.monotonic()
        self.passes += 1
        if self.passes <= UNTIMED_PASSES:
            self.origin = now, step
        elapsed, done = now - self.origin[0], step - self.origin[1]
        if done <= 0 or now < self.last_told + 0.5:
            return
        self.last_told, left = now, (self.steps - step) * elapsed / done
        self.events.emit("pace", step=step, seconds_left=left)
        if elapsed >= SETTLED_AFTER_SECONDS and not self.has_announced:
            self.has_announced = True
            self.events.note(
                expectation(f"At {elapsed / done:.3g} s a step, training takes about", now - self.started + left)
            )


def expectation(opening: str, seconds: float) -> str:
    return f"{opening} {spoken_duration(seconds)} in all." + (
        f" {WAYS_TO_SHORTEN}" if seconds > LONG_RUN_SECONDS else ""
    )


def announce(trainer: Trainer, events: Events, step: int) -> None:
    plan, data, model = trainer.plan, trainer.data, trainer.model
    if step:
        events.note(f"Resuming from the checkpoint of step {step:,}.")
    else:
        events.emit("plan", values=plan.model_dump(exclude={"format"}) | {"parameters": weight_count(model)})
    unit, fast_path = ("example", "shared prefixes") if data.tokens.prompted else ("row", "packed rows")
    unit = "pair" if data.together > 1 else unit
    path = f"padded rows, since {trainer.obstacle}" if trainer.obstacle else fast_path
    events.note(
        f"Training {plan.architecture} ({weight_count(model) / 1e6:,.1f}M parameters, depth {plan.depth}, width "
        f"{model.config.hidden_size}, context {plan.context_length}) on {trainer.hardware.name} in {plan.precision}, "
        f"with {path}."
    )
    events.note(
        f"{counted(plan.steps, 'step')} of {counted(plan.batch_size, unit)} "
        f"({plan.steps * plan.batch_size / len(data):.2f} epochs): {plan.optimizer} at {plan.lr:.3g}, "
        f"{counted(plan.warmup, 'step')} of warm-up, {plan.schedule}, weight decay {plan.weight_decay:.3g}."
    )
    if trainer.preferences:
        events.note(f"The objective is {plan.objective.upper()} with beta {plan.beta:g}, against the base's scores.")
    if lora := trainer.job.shape.lora:
        events.note(f"LoRA of rank {lora.rank} trains {model.num_parameters(only_trainable=True):,} of the parameters.")
    events.note(
        f"Passes of up to {trainer.passes.tokens:,} tokens{', recomputing activations,' * trainer.passes.recompute} "
        f"take about {gigabytes(trainer.passes.peak_bytes)} of memory."
    )
    if data.too_long:
        events.note(
            f"{data.too_long:,} of {len(data.tokens):,} examples are longer than the context, and are cut without an "
            f"end token. model.context_length={data.tokens.longest - 1} would hold them all."
        )
    if data.unanswered:
        events.note(f"In {data.unanswered:,} of them the prompt alone fills the context, so they are not trained on.")
    # With `minutes`, the timed steps have compiled it, and a guess would only contradict them.
    if trainer.compiled and not trainer.job.train_config.minutes:
        events.note(
            expectation("Compiling first. At this device's usual rate, training takes about", trainer.expected_seconds)
        )
    events.emit("start", step=step, steps=plan.steps, micro_batch_tokens=trainer.layout.micro_batch_tokens)
