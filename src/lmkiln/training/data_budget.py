"""How much text a run could train on, from its recipe alone. It errs on the high side."""

import math

from lmkiln.recipe.schema import Recipe

BYTES_PER_TOKEN = 5
# The smallest pretrained models in use. A larger one gets through less text.
PRETRAINED_PARAMETERS = 100_000_000
# More than the plan gives a step of any run under 30 billion tokens.
STEP_TOKENS = 1 << 19
VOCABULARY = 8192


def usable_bytes(spec: Recipe) -> float:
    """Infinite unless steps or minutes bound the run."""
    if spec.train.steps:
        return BYTES_PER_TOKEN * spec.train.steps * _step_tokens(spec)
    return BYTES_PER_TOKEN * _affordable_tokens(spec, spec.train.minutes) if spec.train.minutes else math.inf


def _step_tokens(spec: Recipe) -> int:
    from lmkiln.training.job import FROM_SCRATCH_CONTEXT
    from lmkiln.training.plan import FINE_TUNING_BATCH

    batch_size = spec.train.batch_size or (FINE_TUNING_BATCH if spec.model.pretrained else None)
    return batch_size * (spec.model.context_length or FROM_SCRATCH_CONTEXT) if batch_size else STEP_TOKENS


def _affordable_tokens(spec: Recipe, minutes: float) -> float:
    import torch

    from lmkiln.models.architectures import matrix_parameters
    from lmkiln.models.devices import Hardware, choose_device
    from lmkiln.training.plan import TOKENS_PER_PARAMETER

    train, model = spec.train, spec.model
    device = choose_device(train.device)
    gpus = torch.cuda.device_count() if device.type == "cuda" else 1
    ranks = train.hosts * (gpus if train.processes == "auto" else train.processes)
    tokens_times_parameters = minutes * 60 * Hardware(device, ranks).usual_flops / 6
    if model.pretrained:
        return tokens_times_parameters / PRETRAINED_PARAMETERS
    if model.depth:
        return tokens_times_parameters / matrix_parameters(model.depth, VOCABULARY)
    # The plan sizes the model to the time.
    return math.sqrt(tokens_times_parameters * TOKENS_PER_PARAMETER)
