"""A task's questions, read from a table."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from lmkiln.data.readers.columns import find_column
from lmkiln.data.readers.reading import source_records
from lmkiln.recipe.data import Origin
from lmkiln.recipe.evaluation import TaskSettings
from lmkiln.recipe.prompt import parse_template
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.resolving import resolve_source
from lmkiln.store.checksums import value_checksum
from lmkiln.store.stage import fingerprint

MOST_QUESTIONS = 200_000


class Question(NamedTuple):
    prompt: str
    shown: list[str]
    """The row's own text in the prompt, without the template's wording."""
    answer: str
    choices: tuple[str, ...] = ()
    right: int = 0
    """The answer's place among the choices."""
    tools: Any = None


@dataclass(frozen=True)
class Exam:
    questions: list[Question] = field(default_factory=list, repr=False)
    """They are kept out of the training text."""
    examiner: Any = None
    """Whatever else decides the score, such as a function."""

    @cached_property
    def checksum(self) -> str:
        return value_checksum([self.questions, fingerprint(self.examiner)])


@dataclass(frozen=True)
class Row:
    place: str
    cells: Mapping[str, Any]

    def cell(self, column: str) -> Any:
        value = self.cells[find_column(column, list(self.cells), self.place, "Name one of those in the task.")]
        if value is None or (isinstance(value, str) and not value.strip()):
            raise KilnError(f"{self.place}: {column} is empty. Fill it in, or remove the row.")
        return value

    def text(self, column: str) -> str:
        return as_text(self.cell(column))

    def prompt(self, template: str) -> tuple[str, list[str]]:
        parts = parse_template(template)
        shown = {part.name: self.text(part.name) for part in parts if not isinstance(part, str)}
        return "".join(part if isinstance(part, str) else shown[part.name] for part in parts), list(shown.values())


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def read_questions(settings: TaskSettings, question_of: Callable[[Row], Question]) -> Exam:
    assert settings.source
    try:
        source = resolve_source(Origin(source=settings.source))
    except KilnError as error:
        raise KilnError(str(error).replace("data.source", "source")) from None
    shown = [part.name for part in parse_template(settings.prompt) if not isinstance(part, str)]
    choices = settings.choices if isinstance(settings.choices, list) else [settings.choices]
    columns = [name for name in (*shown, *choices, settings.answer) if isinstance(name, str)]
    rows = islice(source_records(source, columns), settings.limit or MOST_QUESTIONS + 1)
    questions = [question_of(Row(place, cells)) for place, cells in rows]
    if not questions:
        raise KilnError(f"{source.files[0].name} has no questions. Name a table that has some.")
    if len(questions) > MOST_QUESTIONS:
        raise KilnError(f"there are over {MOST_QUESTIONS:,} questions. Take fewer with limit.")
    return Exam(questions)
