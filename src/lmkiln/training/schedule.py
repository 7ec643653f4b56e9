"""The learning rate of each optimizer step, as a share of the peak."""

import math

from lmkiln.training.job import Plan

WIND_DOWN_SHARE = 0.7
# Each takes the share of the steps after the warm-up that are behind.
DECAYS = {
    "cosine": lambda behind: (1 + math.cos(math.pi * behind)) / 2,
    "linear": lambda behind: 1 - behind,
    "wind_down": lambda behind: min(1, (1 - behind) / WIND_DOWN_SHARE),
}


def rate_share(plan: Plan, step: int, final: float) -> float:
    """Steps count from 0, and none is wasted on a rate of zero."""
    if step < plan.warmup:
        return (step + 1) / plan.warmup
    return final + (1 - final) * DECAYS[plan.schedule]((step - plan.warmup) / (plan.steps - plan.warmup))
