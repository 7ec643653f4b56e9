"""What training minimises. An objective turns the log-probabilities of a step's examples into a loss.

It sees one micro-batch, and gives a loss for each row of data in it: a pair, or a chat. The trainer takes the mean over
the whole step, so that neither the ranks nor the size of a micro-batch change the gradient.

`plan` reads the table, so torch is not imported here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from lmkiln.recipe.training import TrainConfig
from lmkiln.runtime.errors import KilnError

if TYPE_CHECKING:
    from torch import Tensor

NEXT_TOKEN = "next_token"
DATA_SHAPES = {
    "none": "has no chosen and rejected answers and no labels",
    "pairs": "has pairs of a chosen and a rejected answer",
    "marks": "has chats with a label of true or false",
}


@dataclass(frozen=True)
class Feedback:
    """What is known of each example. Of a pair, the chosen one comes first."""

    reference: "Tensor"
    """The reference model's log-probability of its answer."""
    desirable: "Tensor"
    weights: "Tensor"
    """Under these, all desirable examples together count as much as all others."""
    beta: float
    kl: "Tensor | float" = 0.0
    """How far the model has moved from the reference, estimated on the whole step."""

    def of(self, members: "Tensor") -> Self:
        each = {name: getattr(self, name)[members] for name in ("reference", "desirable", "weights")}
        return replace(self, **each)


@dataclass(frozen=True)
class Objective:
    losses: Callable[["Tensor", Any], "Tensor"]
    learns_from: str | None = None
    """The feedback that it needs. Without any it has no reference, and is given one sum over all the tokens."""
    needs_kl: bool = False


def next_token(log_probs: "Tensor", _: None) -> "Tensor":
    return -log_probs


def dpo(log_probs: "Tensor", feedback: Feedback) -> "Tensor":
    """Rafailov et al., 2023."""
    from torch.nn.functional import logsigmoid

    chosen, rejected = (log_probs - feedback.reference).view(-1, 2).T
    return -logsigmoid(feedback.beta * (chosen - rejected))


def kto(log_probs: "Tensor", feedback: Feedback) -> "Tensor":
    """Ethayarajh et al., 2024."""
    gains = feedback.beta * (log_probs - feedback.reference - feedback.kl)
    return feedback.weights * (-gains).where(feedback.desirable, gains).sigmoid()


# The first for each kind of feedback is its default.
OBJECTIVES = {
    NEXT_TOKEN: Objective(next_token),
    "dpo": Objective(dpo, learns_from="pairs"),
    "kto": Objective(kto, learns_from="marks", needs_kl=True),
}


def check_objective(train: TrainConfig) -> None:
    if train.objective not in (None, *OBJECTIVES):
        raise KilnError(f"train.objective is {train.objective}. Choose from {', '.join(OBJECTIVES)}.")


def choose_objective(train: TrainConfig, feedback: str, has_base: bool) -> str:
    """The one that the recipe names, or else the one for the data's shape."""
    check_objective(train)
    fitting = [name for name, each in OBJECTIVES.items() if each.learns_from == feedback] + [NEXT_TOKEN]
    name = train.objective or fitting[0]
    if name not in fitting:
        raise KilnError(
            f"train.objective={name} is for data that {DATA_SHAPES[str(OBJECTIVES[name].learns_from)]}, and this data "
            f"{DATA_SHAPES[feedback]}.\nLeave train.objective out to train with {fitting[0]}."
        )
    if name != NEXT_TOKEN and not has_base:
        raise KilnError(
            f"The data {DATA_SHAPES[feedback]}. {name.upper()} learns from those how to change a model that can answer "
            "already, and the recipe names none.\n"
            f"Set model.pretrained, or set train.objective={NEXT_TOKEN} to learn the good answers alone."
        )
    if name == NEXT_TOKEN and train.beta:
        raise KilnError(f"train.beta is set, but the objective is {NEXT_TOKEN}, which has none. Leave it out.")
    return name
