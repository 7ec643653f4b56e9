"""A task that is the user's own function of a model's folder."""

import math
from numbers import Real

from lmkiln.data.cleaners import describe_failure, find_own_function
from lmkiln.evaluation.scored_model import ScoredModel
from lmkiln.evaluation.tasks.questions import Exam
from lmkiln.recipe.evaluation import TaskSettings
from lmkiln.runtime.errors import KilnError


def prepare(settings: TaskSettings) -> Exam:
    function = find_own_function("function", str(settings.function))
    function.load()
    return Exam(examiner=function)


def score(model: ScoredModel, exam: Exam, settings: TaskSettings, device: str) -> float:
    function, name = exam.examiner.load(), exam.examiner.function
    with model.in_one_folder() as folder:
        try:
            result = function(str(folder))
        except SystemExit:
            raise KilnError(f"your function {name} called exit. Return a number.") from None
        except Exception as error:
            raise KilnError(f"your function {name} failed. {describe_failure(error)}") from None
    if not isinstance(result, Real) or not math.isfinite(result):
        raise KilnError(f"your function {name} returned {result!r:.80}. Return a finite number.")
    return float(result)
