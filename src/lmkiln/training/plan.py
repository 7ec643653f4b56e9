"""The rules that turn a recipe's silences into numbers. docs/training.md states them."""

import math
from collections.abc import Callable
from typing import Any

from lmkiln.data.batching import TrainingSet
from lmkiln.data.mixing import training_set
from lmkiln.data.tokens import Tokens
from lmkiln.models.architectures import DEFAULT_ARCHITECTURE, config_values, matrix_parameters
from lmkiln.models.building import context_limit, load_config
from lmkiln.models.devices import Hardware
from lmkiln.models.files import is_from_scratch
from lmkiln.recipe.training import TrainConfig
from lmkiln.runtime.errors import KilnError
from lmkiln.training.job import FINE_TUNING_CONTEXT, FROM_SCRATCH_CONTEXT, Job, Plan
from lmkiln.training.objectives import NEXT_TOKEN, choose_objective

TOKENS_PER_PARAMETER = 20
MOST_EPOCHS = 4
DEFAULT_MINUTES = 30
FINE_TUNING_BATCH = 32
# A base that lmkiln trained from scratch knows little, and its weights are large from Muon's high rates. So it needs
# more passes and larger steps than one that has read trillions of tokens.
OWN_BASE_EPOCHS, OWN_BASE_RATE_BY_WIDTH = 3, 0.8
# A little data is learned better in more and smaller steps.
FEWEST_FINE_TUNING_STEPS = 48
MOST_EVALUATIONS = 20
BETA = 0.1
# Preferences are learned at a rate this much lower. At that of fine-tuning, good answers become unlikely too.
PREFERENCE_SLOWDOWN = 10
# Attention's memory grows with the square of an example, so a longer context must be asked for.
LONGEST_DEFAULT_CONTEXT = 8192
MOST_UNANSWERED_SHARE = 0.1
MOST_CUT_SHARE = 0.01


def make_plan(job: Job, tokens: Tokens, hardware: Hardware, note: Callable[[str], None]) -> Plan:
    """With `minutes`, the steps are a first guess, for `with_timed_steps` to replace."""
    train_config = job.train_config
    shape = _pretrained_shape(job, tokens) if job.fine_tunes else _new_shape(job, tokens, hardware)
    data = training_set(tokens, shape["context_length"])
    _require_answers(data)
    example_tokens = tokens.stream_length / len(data)
    examples = _horizon_tokens(job, shape["depth"], tokens, hardware) / example_tokens
    batch_size = train_config.batch_size or _batch_size(job, examples, example_tokens)
    steps = train_config.steps or math.ceil(round(examples / batch_size, 6))
    optimizer = train_config.optimizer or ("adamw" if job.fine_tunes else "muon")
    objective = choose_objective(train_config, tokens.feedback, job.fine_tunes)
    plan = Plan(
        **shape,
        batch_size=batch_size,
        optimizer=optimizer,
        objective=objective,
        beta=None if objective == NEXT_TOKEN else train_config.beta or BETA,
        lr=train_config.lr
        or _rate(job, optimizer, shape["depth"], steps) / (1 if objective == NEXT_TOKEN else PREFERENCE_SLOWDOWN),
        weight_decay=0 if train_config.weight_decay is None else train_config.weight_decay,
        schedule=train_config.schedule or ("cosine" if job.fine_tunes else "wind_down"),
        precision=hardware.best_precision if train_config.precision == "auto" else train_config.precision,
        steps=0,
        warmup=0,
        evaluate_every=0,
    )
    return _with_steps(plan, job, steps, (lambda _: None) if train_config.minutes else note)


def with_timed_steps(plan: Plan, job: Job, tokens: Tokens, affordable: int, note: Callable[[str], None]) -> Plan:
    """Time that is left after the last useful epoch would go into learning the corpus by heart."""
    useful = math.ceil(MOST_EPOCHS * len(training_set(tokens, plan.context_length)) / plan.batch_size)
    if useful < affordable:
        note(f"This takes less time, since over {MOST_EPOCHS} epochs would overfit. train.epochs allows more.")
    return _with_steps(plan, job, min(affordable, useful), note)


def _with_steps(plan: Plan, job: Job, steps: int, note: Callable[[str], None]) -> Plan:
    starts_at_zero = plan.optimizer == "muon" and not job.fine_tunes
    warmup = _warmup_steps(job.train_config, steps, "0%" if starts_at_zero else "5%")
    if warmup > steps / 2:
        note(f"A warm-up of {warmup:,} steps is over half of the {steps:,}, so it is shortened to {steps // 10:,}.")
        warmup = steps // 10
    evaluations = min(MOST_EVALUATIONS, max(2, steps // 200))
    every = job.train_config.evaluate_every or math.ceil(steps / evaluations)
    return plan.model_copy(update={"steps": steps, "warmup": warmup, "evaluate_every": every})


def _warmup_steps(train_config: TrainConfig, steps: int, default: str) -> int:
    asked = default if train_config.warmup is None else train_config.warmup
    return asked if isinstance(asked, int) else round(steps * float(asked.rstrip("%")) / 100)


def _pretrained_shape(job: Job, tokens: Tokens) -> dict[str, Any]:
    assert job.initial_weights
    config = load_config(job.initial_weights)
    if config.get_text_config() is not config and not hasattr(config, "num_hidden_layers"):
        raise KilnError(
            f"model.pretrained is a {config.model_type}, whose text part transformers cannot run as a model of its "
            "own. Name a model for text alone."
        )
    limit, asked = context_limit(config), job.shape.context_length
    if limit and asked and asked > limit:
        raise KilnError(f"model.context_length is {asked}, but the pretrained model has only {limit} positions.")
    context_length = asked or _fitting_context(tokens, FINE_TUNING_CONTEXT, limit)
    return {
        "architecture": config.model_type,
        "depth": config.num_hidden_layers,
        "config": {},
        "context_length": context_length,
    }


def _new_shape(job: Job, tokens: Tokens, hardware: Hardware) -> dict[str, Any]:
    shape = job.shape
    architecture = shape.architecture or DEFAULT_ARCHITECTURE
    depth = shape.depth or _depth(job, tokens, hardware)
    context_length = shape.context_length or _context_length(depth, tokens)
    config = config_values(architecture, depth, context_length, shape.config)
    return {"architecture": architecture, "depth": depth, "config": config, "context_length": context_length}


def _depth(job: Job, tokens: Tokens, hardware: Hardware) -> int:
    """The deepest model that both the corpus and the time can feed."""
    flops = (job.train_config.minutes or DEFAULT_MINUTES) * 60 * hardware.usual_flops

    def is_fed(depth: int) -> bool:
        parameters = matrix_parameters(depth, tokens.vocab_size)
        available = min(MOST_EPOCHS * tokens.stream_length, flops / (6 * parameters))
        return available >= TOKENS_PER_PARAMETER / 4 * parameters

    return max(filter(is_fed, range(2, 65, 2)), default=2)


def _context_length(depth: int, tokens: Tokens) -> int:
    if tokens.prompted:
        return _fitting_context(tokens, min(FROM_SCRATCH_CONTEXT, 1 << max(6, tokens.longest.bit_length())), None)
    return 256 if depth <= 6 else 512 if depth <= 8 else 1024 if depth <= 10 else 2048


def _fitting_context(tokens: Tokens, usual: int, positions: int | None) -> int:
    """The usual length, doubled until it cuts no example. Plain text goes on in the next row, so any length fits it."""
    needed, most = tokens.longest - 1 if tokens.prompted else 0, min(positions or math.inf, LONGEST_DEFAULT_CONTEXT)
    if needed <= most:
        return int(min(most, max(usual, 1 << (needed - 1).bit_length())))
    # No setting could hold these. A stray one is cut and counted, and does not stop the run.
    if most == positions and tokens.count_longer(int(most) + 1) <= MOST_CUT_SHARE * len(tokens):
        return int(most)
    is_possible = needed <= (positions or needed)
    raise KilnError(
        f"{tokens.count_longer(int(most) + 1):,} of {len(tokens):,} examples are longer than the {most:,} tokens that "
        f"{'the model has positions for' if most == positions else 'the context has at most by default'}. "
        f"The longest has {needed:,}.\n"
        f"{f'Set model.context_length={needed}' if is_possible else 'Choose a model with more positions'} to train "
        f"on them whole, set model.context_length={most} to cut them, or leave them out with data.max_chars."
    )


def _require_answers(data: TrainingSet) -> None:
    if data.unanswered > MOST_UNANSWERED_SHARE * len(data.tokens):
        raise KilnError(
            f"{data.unanswered:,} of {len(data.tokens):,} examples have nothing to learn within the "
            f"{data.context_length:,} tokens of model.context_length, since their prompts alone fill them.\n"
            f"Raise it ({data.tokens.longest - 1} holds them all, if the model has the positions), "
            "or shorten the prompts."
        )


def _horizon_tokens(job: Job, depth: int, tokens: Tokens, hardware: Hardware) -> float:
    train_config, corpus = job.train_config, float(tokens.stream_length)
    if train_config.epochs or job.fine_tunes:
        return (train_config.epochs or (OWN_BASE_EPOCHS if _has_own_base(job) and tokens.prompted else 1)) * corpus
    parameters = matrix_parameters(depth, tokens.vocab_size)
    affordable = (train_config.minutes or DEFAULT_MINUTES) * 60 * hardware.usual_flops / (6 * parameters)
    if train_config.minutes:
        return min(affordable, MOST_EPOCHS * corpus)
    # A depth that the recipe names gets its full horizon, however long that takes.
    return min(TOKENS_PER_PARAMETER * parameters, MOST_EPOCHS * corpus, math.inf if job.shape.depth else affordable)


def _batch_size(job: Job, examples: float, example_tokens: float) -> int:
    if job.fine_tunes:
        return min(FINE_TUNING_BATCH, 2 ** max(2, math.floor(math.log2(examples / FEWEST_FINE_TUNING_STEPS))))
    step_tokens = 2048 * (examples * example_tokens / 5e5) ** 0.5
    return 2 ** max(2, round(math.log2(step_tokens / example_tokens)))


def _fine_tuning_rate(job: Job) -> float:
    """Wider models take smaller steps: 1e-4 for GPT-2, and 2e-5 at 7B parameters."""
    assert job.initial_weights
    width = load_config(job.initial_weights).hidden_size
    if _has_own_base(job):
        return OWN_BASE_RATE_BY_WIDTH / max(width, 128)
    return 4e-4 if job.shape.lora else min(1e-4, 0.08 / width)


def _has_own_base(job: Job) -> bool:
    return job.initial_weights is not None and is_from_scratch(job.initial_weights)


def _rate(job: Job, optimizer: str, depth: int, steps: int) -> float:
    if job.fine_tunes:
        return _fine_tuning_rate(job) * (1 if optimizer == "adamw" else 10)
    if optimizer == "adamw":
        return 8e-3 / max(depth, 4)
    # Short runs do best at 0.04. Long ones get the 0.02 that is usual for Muon.
    return round(0.04 * min(1, max(0.5, (250 / steps) ** 0.25)), 4)
