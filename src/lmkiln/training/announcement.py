"""What a training says of itself before its first step."""

from lmkiln.training.events import Events
from lmkiln.training.pace import expectation
from lmkiln.training.trainer import Trainer
from lmkiln.wording import counted


def announce(trainer: Trainer, events: Events, step: int) -> None:
    plan, data, model = trainer.plan, trainer.data, trainer.model
    if step:
        events.note(f"Resuming from the checkpoint of step {step:,}.")
    else:
        events.emit("plan", values=plan.model_dump(exclude={"format"}) | {"parameters": model.num_parameters()})
    unit, fast_path = ("example", "shared prefixes") if data.tokens.prompted else ("row", "packed rows")
    path = f"padded rows, since {trainer.obstacle}" if trainer.obstacle else fast_path
    events.note(
        f"Training {plan.architecture} ({model.num_parameters() / 1e6:,.1f}M parameters, depth {plan.depth}, width "
        f"{model.config.hidden_size}, context {plan.context_length}) on {trainer.hardware.name} in {plan.precision}, "
        f"with {path}."
    )
    events.note(
        f"{counted(plan.steps, 'step')} of {counted(plan.batch_size, unit)} "
        f"({plan.steps * plan.batch_size / len(data):.2f} epochs): {plan.optimizer} at {plan.lr:.3g}, "
        f"{counted(plan.warmup, 'step')} of warm-up, {plan.schedule}, weight decay {plan.weight_decay:.3g}."
    )
    if lora := trainer.job.shape.lora:
        events.note(f"LoRA of rank {lora.rank} trains {model.num_parameters(only_trainable=True):,} of the parameters.")
    if data.too_long:
        events.note(
            f"{data.too_long:,} of {len(data):,} examples are longer than the context, and are cut without an end "
            f"token. model.context_length={data.tokens.longest - 1} would hold them all."
        )
    if data.unanswered:
        events.note(f"In {data.unanswered:,} of them the prompt alone fills the context, so they are not trained on.")
    # With `minutes`, the timed steps have compiled it, and a guess would only contradict them.
    if trainer.compiled and not trainer.job.learning.minutes:
        events.note(
            expectation("Compiling first. At this device's usual rate, training takes about", trainer.expected_seconds)
        )
    events.emit("start", step=step, steps=plan.steps, micro_batch_tokens=trainer.layout.micro_batch_tokens)
