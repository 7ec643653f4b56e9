"""The table of evaluation tasks, and the stage that caches a model's score on one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lmkiln.evaluation.scored_model import ScoredModel
from lmkiln.evaluation.tasks import choice, generate, lm_eval, own_function
from lmkiln.evaluation.tasks.questions import Exam
from lmkiln.recipe.evaluation import TaskSettings
from lmkiln.runtime.errors import placed
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.stage import Unhashed, stage


class TaskKind(NamedTuple):
    prepare: Callable[[TaskSettings], Exam]
    """Runs before any training, and refuses what is wrong."""
    score: Callable[[ScoredModel, Exam, TaskSettings, str], float]
    """Of a model, on a device."""


TASK_KINDS = {
    "choice": TaskKind(choice.prepare, choice.score),
    "generate": TaskKind(generate.prepare, generate.score),
    "function": TaskKind(own_function.prepare, own_function.score),
    "lm_eval": TaskKind(lm_eval.prepare, lm_eval.score),
}


@dataclass(frozen=True)
class Task:
    exam: Exam
    settings: TaskSettings
    """Without its paths: the exam stands for what they hold."""


@dataclass(frozen=True, kw_only=True)
class TaskScore(Artifact):
    score: float


def prepare_task(name: str, settings: TaskSettings) -> Task:
    with placed(f"evaluate.tasks.{name}"):
        exam = TASK_KINDS[settings.kind].prepare(settings)
    return Task(exam, settings.model_copy(update=dict.fromkeys(["source", "function", "task"])))


def task_scores(model: ScoredModel, identity: Any, tasks: Mapping[str, Task], device: str) -> dict[str, TaskScore]:
    """`identity` is whatever decides the model's answers."""
    scores = {}
    for name, task in tasks.items():
        with placed(f"evaluate.tasks.{name}"):
            scores[name] = _scored(identity, task, Unhashed((model, device)))
    return scores


@stage("task-score", version=1, result=TaskScore)
def _scored(model: Any, task: Task, where: Unhashed[tuple[ScoredModel, str]], *, out: Path) -> Counts:
    loaded, device = where.value
    return {"score": TASK_KINDS[task.settings.kind].score(loaded, task.exam, task.settings, device)}
