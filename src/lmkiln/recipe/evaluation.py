"""The recipe's `evaluate` and `gate`: the user's own tests of a model, and what they decide."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from lmkiln.recipe.prompt import parse_template
from lmkiln.recipe.section import Section
from lmkiln.runtime.errors import did_you_mean

HOLDOUT = "holdout"
# It becomes part of an MLflow metric's name.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_-]{0,63}$")]
# The keys that each kind needs, and those that it also takes.
TASK_KEYS = {
    "choice": ({"source", "choices", "answer"}, {"prompt", "normalize", "limit"}),
    "generate": ({"source", "prompt", "answer"}, {"match", "max_new_tokens", "limit"}),
    "function": ({"function"}, set()),
    "lm_eval": ({"task"}, {"metric", "limit"}),
}


class TaskSettings(Section):
    kind: str
    """choice, generate, function or lm_eval. Each gives one number, and higher is better."""
    source: str | list[str] | None = None
    """For choice and generate: the table of questions, as any source."""
    prompt: str = ""
    """The question, with {column} for each column that it shows."""
    choices: str | list[str] | None = None
    """For choice: the column that lists the choices, or a list of columns with one each."""
    answer: str | NonNegativeInt | None = None
    """The column of the right answer. For choice it holds a place from 0, a letter or the text; or give the place."""
    normalize: bool = False
    """For choice: divide each log-probability by the choice's length, as lm-eval's acc_norm does."""
    match: Literal["exact", "contains", "number", "tool_call"] = "exact"
    """For generate: how the model's answer is compared with the right one."""
    max_new_tokens: PositiveInt | None = None
    """For generate: where an answer is cut. By default twice the longest right answer, and at least 64."""
    function: str | None = Field(default=None, pattern=r"^.+:\w+$")
    """For function: module:function, which takes the model's folder and gives a number."""
    task: str | None = None
    """For lm_eval: the name of one of its tasks or groups, or a task's YAML file."""
    metric: str | None = None
    """For lm_eval: which of the task's metrics counts. By default its first."""
    limit: PositiveInt | None = None
    """Ask only the first so many questions."""

    @field_validator("prompt")
    @classmethod
    def _is_a_template(cls, prompt: str) -> str:
        parse_template(prompt)
        return prompt

    @model_validator(mode="after")
    def _has_the_keys_of_its_kind(self) -> Self:
        if self.kind not in TASK_KEYS:
            raise ValueError(f"there is no kind {self.kind}. {did_you_mean(self.kind, TASK_KEYS)}")
        needed, optional = TASK_KEYS[self.kind]
        if missing := needed - self.model_fields_set:
            raise ValueError(f"a task of the kind {self.kind} needs {', '.join(sorted(missing))}.")
        if foreign := self.model_fields_set - needed - optional - {"kind"}:
            raise ValueError(f"a task of the kind {self.kind} takes no {', '.join(sorted(foreign))}.")
        if self.kind == "generate" and not isinstance(self.answer, str):
            raise ValueError("answer names the column of the right answers. Quote a name that is a number.")
        return self


class Evaluate(Section):
    tasks: dict[Name, TaskSettings] = Field(default_factory=dict)
    """Tests of your own, by name. The base, the champion and the candidate take each."""


class Gate(Section):
    tolerance: float = Field(0.02, ge=0, lt=1)
    """By what share of its score a candidate may be worse on any held-out text or task, and still be promoted."""
    metric: str = HOLDOUT
    """What a candidate must be better at: holdout, or a task's name."""
    require: dict[str, float] = Field(default_factory=dict)
    """The least score that a candidate must have, by the task's name."""
    promote: Literal["auto", "manual"] = "auto"
    """With manual, a candidate that passes is held until someone runs `lmkiln promote`."""

    def check_against(self, evaluate: Evaluate) -> None:
        if HOLDOUT in evaluate.tasks:
            raise ValueError(f"evaluate.tasks.{HOLDOUT} has the name of the held-out score. Give it another.")
        if unknown := [name for name in {self.metric, *self.require} - {HOLDOUT} if name not in evaluate.tasks]:
            known = ", ".join(evaluate.tasks) or "none"
            raise ValueError(f"the gate names the task {unknown[0]}, but evaluate.tasks has {known}.")
        if HOLDOUT in self.require:
            raise ValueError("gate.require takes the names of tasks, and not holdout.")
