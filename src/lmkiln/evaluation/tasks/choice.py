"""Multiple choice, scored as lm-eval scores it: the likeliest continuation is the model's answer."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from string import ascii_uppercase
from typing import Any

import numpy as np
import pyarrow as pa

from lmkiln.data.batching import Example
from lmkiln.data.templates import PromptFormat, opening_id
from lmkiln.evaluation.scored_model import ScoredModel
from lmkiln.evaluation.tasks.questions import Exam, Question, Row, as_text, read_questions
from lmkiln.recipe.evaluation import TaskSettings
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import excerpt
from lmkiln.tokenizer.encoder import Encoder

# Examples are padded to one width while they are laid out.
CHOICES_AT_ONCE = 8192


def prepare(settings: TaskSettings) -> Exam:
    return read_questions(settings, partial(_question, settings))


def _question(settings: TaskSettings, row: Row) -> Question:
    if isinstance(settings.choices, list):
        choices = tuple(map(row.text, settings.choices))
    else:
        choices = _listed(row.cell(str(settings.choices)))
    if len(choices) < 2 or not all(map(str.strip, choices)):
        raise KilnError(f"{row.place}: {settings.choices} is no list of two or more choices.")
    given = settings.answer if isinstance(settings.answer, int) else row.cell(str(settings.answer))
    if len(places := _places_meant(given, choices)) != 1:
        cause = "could mean two choices" if places else f"is none of the {len(choices)} choices"
        raise KilnError(
            f"{row.place}: the answer {excerpt(as_text(given))} {cause}. Give its place from 0, as a number in JSON."
        )
    right = places.pop()
    return Question(*row.prompt(settings.prompt), choices[right], choices, right)


def _listed(cell: Any) -> tuple[str, ...]:
    """A spreadsheet can only spell a list."""
    with suppress(ValueError):
        cell = json.loads(cell) if isinstance(cell, str) else cell
    return tuple(map(as_text, cell)) if isinstance(cell, list) else ()


def _places_meant(answer: Any, choices: tuple[str, ...]) -> set[int]:
    """A number is a place. Text may spell a place, a letter or a choice."""
    text, places = as_text(answer).strip(), range(len(choices))
    by_place = {place for place in places if text == str(place)}
    if isinstance(answer, int) and not isinstance(answer, bool):
        return by_place
    by_letter = {place for place in places if text.upper() == ascii_uppercase[place : place + 1]}
    return by_place | by_letter | set([place for place in places if text == choices[place].strip()][:1])


def score(model: ScoredModel, exam: Exam, settings: TaskSettings, device: str) -> float:
    questions = exam.questions
    likelihoods = log_likelihoods(model, questions, device)
    if settings.normalize:
        likelihoods /= [len(choice) for each in questions for choice in each.choices]
    borders = pairwise(np.cumsum([0, *(len(each.choices) for each in questions)]))
    picks = (likelihoods[start:stop].argmax() for start, stop in borders)
    return float(np.mean([pick == each.right for pick, each in zip(picks, questions, strict=True)]))


def log_likelihoods(model: ScoredModel, questions: list[Question], device: str) -> np.ndarray:
    """Of each choice in turn. Laid out as a forest, a question's choices share its prompt."""
    scorer = replace(model, prompt_format=PromptFormat(template="{text}")).scorer(device)
    groups = [[example] for example in _examples(questions, scorer.encoder, scorer.context_length)]
    starts = range(0, len(groups), CHOICES_AT_ONCE)
    return -np.concatenate([scorer.summed_losses(groups[start : start + CHOICES_AT_ONCE])[0] for start in starts])


def _examples(questions: list[Question], encoder: Encoder, context_length: int) -> list[Example]:
    """A choice follows its prompt after a space. A prompt that is too long loses its start."""
    prompts = _encoded([each.prompt.rstrip() for each in questions], encoder)
    wholes = iter(_encoded([f"{each.prompt} {choice}" for each in questions for choice in each.choices], encoder))
    examples = []
    for question, prompt in zip(questions, prompts, strict=True):
        opening = [opening_id(encoder)] if encoder.start_id is not None or not prompt else []
        for _ in question.choices:
            choice = next(wholes)[len(prompt) :]
            ids = np.array(opening + prompt + choice)[-context_length - 1 :]
            examples.append((ids, np.arange(len(ids)) >= len(ids) - len(choice)))
    return examples


def _encoded(texts: list[str], encoder: Encoder) -> list[list[int]]:
    ids, offsets = encoder.encode(pa.array(texts, pa.large_string()))
    return [ids[start:stop].tolist() for start, stop in pairwise(offsets)]
