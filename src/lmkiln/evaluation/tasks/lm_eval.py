"""A task of EleutherAI's lm-evaluation-harness, which is an optional extra."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from itertools import islice
from pathlib import Path
from typing import Any

from lmkiln.evaluation.scored_model import ScoredModel
from lmkiln.evaluation.tasks.questions import Exam, Question
from lmkiln.recipe.evaluation import TaskSettings
from lmkiln.runtime.errors import KilnError, first_line
from lmkiln.store.artifact import Counts
from lmkiln.store.checksums import read_checksum, value_checksum
from lmkiln.store.stage import stage

QUESTIONS_FILE = "questions.json"
BATCH_SIZE = 16


@dataclass(frozen=True)
class HarnessTask:
    name: str
    """Or the path of its YAML file."""
    checksum: str

    @property
    def is_file(self) -> bool:
        return Path(self.name).is_absolute()

    def manager(self) -> Any:
        from lm_eval.tasks import TaskManager

        # Its index of all its own tasks takes seconds to read.
        return TaskManager(include_defaults=not self.is_file)


def prepare(settings: TaskSettings) -> Exam:
    name = str(settings.task)
    try:
        release = version("lm_eval")
    except PackageNotFoundError:
        raise KilnError("this kind needs lm-eval. Install lmkiln with its extra `lm-eval`.") from None
    is_file = Path(name).is_absolute()
    if is_file and not Path(name).is_file():
        raise KilnError(f"{name} does not exist. Name one of lm-eval's tasks, or a task's YAML file.")
    task = HarnessTask(name, value_checksum([release, read_checksum(Path(name)) if is_file else name]))
    # A task of the user's own may read files that have changed since.
    if is_file:
        return Exam(_read_questions(task, settings), task)
    stored = _stored_questions(task, settings.model_copy(update={"task": None}))
    return Exam([Question(*each[:3]) for each in json.loads((stored.path / QUESTIONS_FILE).read_bytes())], task)


@stage("lm-eval-questions", version=1)
def _stored_questions(task: HarnessTask, settings: TaskSettings, *, out: Path) -> Counts:
    (out / QUESTIONS_FILE).write_text(json.dumps(_read_questions(task, settings)))
    return {}


def _read_questions(task: HarnessTask, settings: TaskSettings) -> list[Question]:
    with _explaining(task):
        loaded = task.manager().load(task.name)
        tasks = list(loaded["tasks"].values())
        questions = [_question(each, doc) for each in tasks for doc in islice(each.eval_docs, settings.limit)]
    if len(tasks) > 1 and not loaded["groups"]:
        raise KilnError(f"{task.name} is a tag of {len(tasks)} tasks, with no score of its own. Name one of them.")
    metrics = tasks[0].higher_is_better()
    if not metrics.get(metric := settings.metric or next(iter(metrics))):
        usable = ", ".join(name for name, is_higher in metrics.items() if is_higher) or "none"
        raise KilnError(f"{task.name} has no metric {metric} for which higher is better. It has {usable}.")
    return questions


def _question(task: Any, doc: dict[str, Any]) -> Question:
    """A task's wording around the document's own text would be in no training text."""
    prompt, target = str(task.doc_to_text(doc)), task.doc_to_target(doc)
    if isinstance(target, int) and task.config.doc_to_choice is not None:
        target = task.doc_to_choice(doc)[target]
    return Question(prompt, [cell for cell in doc.values() if isinstance(cell, str) and cell in prompt], str(target))


def score(model: ScoredModel, exam: Exam, settings: TaskSettings, device: str) -> float:
    from lm_eval import simple_evaluate

    from lmkiln.models.devices import choose_device

    task = exam.examiner
    with model.in_one_folder() as folder, _explaining(task):
        found = simple_evaluate(
            "hf",
            {"pretrained": str(folder)},
            [task.name],
            task_manager=task.manager(),
            device=str(choose_device(device)),
            batch_size=BATCH_SIZE,
            limit=settings.limit,
            bootstrap_iters=0,
            log_samples=False,
        )
    results = found["results"].get(task.name) or next(iter(found["results"].values()))
    # Its keys are METRIC,FILTER.
    scores = [(key.partition(",")[0], value) for key, value in results.items() if "," in key and "_stderr" not in key]
    if not (wanted := [value for metric, value in scores if settings.metric in (None, metric)]):
        raise KilnError(f"lm-eval gave no {settings.metric or 'score'} for {task.name} as a whole. Name a task of it.")
    return float(wanted[0])


@contextmanager
def _explaining(task: HarnessTask) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise KilnError(f"lm-eval failed on {task.name}: {type(error).__name__}: {first_line(error)}") from error
