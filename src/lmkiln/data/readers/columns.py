"""Which columns of a table are meant. That is named by the recipe, known from the keys, or asked for."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from lmkiln.data.readers.interface import Request
from lmkiln.data.readers.row_formats import (
    CHATS,
    CONTEXT,
    QUESTIONS,
    REJECTED,
    SYSTEM,
    Match,
    columns_under,
    key_of,
    matching_formats,
)
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import listed

SAMPLE_ROWS = 500
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-")
# Numbers, amounts, dates and times, and lists of them.
FIGURES = re.compile(r"[\s$€£%+\-.,:/'(]*\d[\d\s$€£%+\-.,:/'()eETZ]*")
# What ids, file names and addresses have, and words do not.
NO_WORD = re.compile(r"[\d/_@]")
SPELLED_LIST = re.compile(r"\s*\[\s*\{")
Sample = Mapping[str, Sequence[object]]


@dataclass(frozen=True)
class Table:
    """What the start of a file shows of it."""

    file: str
    first_row: str
    """As a place: "line 2"."""
    names: Sequence[str]
    sample: Callable[[], Sample]
    holds_lists: Callable[[str], bool] = lambda name: False
    """Whether the column of this name holds lists that may be chats."""

    def holds_chats(self, name: str) -> bool:
        """Under a chat's key one is enough, so that broken rows are reported as such."""
        if self.holds_lists(name):
            return True
        if plain(name) in CHATS:
            return any(isinstance(cell, list) or _spell_lists([cell]) for cell in self.sample().get(name, ()))
        return key_of(name) in CHATS and any(plain(other) == f"{key_of(name)}.role" for other in self.names)


def are_lists(cells: Sequence[object]) -> bool:
    return mostly([isinstance(cell, list) for cell in cells if cell is not None])


def find_column(wanted: str, names: Sequence[str], file: str, way_out: str) -> str:
    """Spreadsheets change the case of a header and pad it, so those differences do not count."""
    matches = [name for name in names if name == wanted] or [name for name in names if plain(name) == plain(wanted)]
    if len(matches) > 1:
        raise KilnError(f'{file} has {len(matches)} columns named "{wanted}". Rename all but one.')
    if not matches:
        raise KilnError(f'{file} has no column "{wanted}". Its columns are {listed(names, 50)}.\n{way_out}')
    return matches[0]


def find_format(table: Table) -> Match | None:
    matches = matching_formats(table.names)
    return next((match for match in matches if not match.format.is_chat or table.holds_chats(match.answer)), None)


def reads_as_chats(match: Match, request: Request) -> bool:
    return match.format.is_chat or bool(match.format.read and not (request.has_template or request.reading.text))


def find_text_column(table: Table, match: Match | None, request: Request) -> str:
    """The column of text or of chats."""
    names, asked = table.names, set(map(plain, request.columns))
    if named := request.reading.text:
        if match and key_of(named) in REJECTED:
            cause = f"{named} holds the answers that a model should not give"
            raise KilnError(f"{table.file}, {table.first_row}: {cause}.\n{_way_to_answers(table, match)}")
        is_there = plain(named) in map(plain, names)
        return find_column(named, names, table.file, "" if is_there else _way_to_text(table, match, asked))
    if "text" in map(plain, names) and (not match or match.format.yields_to_text):
        return find_column("text", names, table.file, "")
    if match and plain(match.answer) not in asked:
        if reads_as_chats(match, request) or asked & set(map(plain, _prompt_columns(table, match))):
            return find_column(match.answer, names, table.file, "")
        cause = f"the rows are {match.format.name}, and not plain text. Its columns are {listed(names, 50)}"
        raise KilnError(f"{table.file}, {table.first_row}: {cause}.\n{_way_to_answers(table, match)}")
    candidates = list(names) if len(names) == 1 else _text_columns(table.sample(), asked)
    if len(candidates) == 1 and key_of(candidates[0]) not in REJECTED and _is_flat(table.sample(), candidates[0]):
        return find_column(candidates[0], names, table.file, "")
    which = f"several columns of text, {listed(candidates)}" if len(candidates) > 1 else "no column of text"
    raise KilnError(
        f"{table.file} has {which}. Its columns are {listed(names, 50)}.\n{_way_to_text(table, None, asked)}"
    )


def plain(name: str) -> str:
    return name.strip().casefold()


def is_figure(cell: str) -> bool:
    return len(cell) < 100 and bool(FIGURES.fullmatch(cell))


def is_prose(cell: str) -> bool:
    return (not cell.isascii() or " " in cell or "\n" in cell) and not is_figure(cell)


def mostly(votes: list[bool]) -> bool:
    return bool(votes) and 2 * sum(votes) >= len(votes)


def _way_to_text(table: Table, match: Match | None, asked: set[str]) -> str:
    if match:
        return _way_to_answers(table, match)
    candidates = _text_columns(table.sample(), asked)
    is_clear = len(candidates) == 1 and key_of(candidates[0]) not in (*QUESTIONS, *CONTEXT, *REJECTED)
    return f"Name one with {shlex.quote(f'data.text={candidates[0]}') if is_clear else 'data.text=COLUMN'}."


def _way_to_answers(table: Table, match: Match) -> str:
    if match.format.is_chat:
        return f"Leave data.text out, to read the chats in {match.answer}."
    sample, prompt = table.sample(), _prompt_columns(table, match)
    setting = f"To learn the answers in {key_of(match.answer)}, set {shlex.quote(f'data.text={match.answer}')}"
    if table.holds_lists(match.answer) and all(_opens_with_a_question(chat) for chat in sample.get(match.answer, ())):
        return f"{setting}."
    needed = [match.answer, *(name for name in prompt if key_of(name) not in CONTEXT)]
    if not all(_is_flat(sample, name) and "." not in name for name in needed):
        return "Leave data.text and the prompt out, to read the rows as chats."
    # A template cannot hold a column that is named text.
    if match.prompt and plain(match.prompt) == "text":
        return f"{setting}. To learn the texts, set data.text=text."
    template = "".join(f"{{{name}}} " for name in prompt if _is_flat(sample, name))
    return f"{setting} {shlex.quote(f'prompt.template={template}{{text}}')}." if template else f"{setting}."


def _prompt_columns(table: Table, match: Match) -> list[str]:
    keys = (*SYSTEM, *CHATS, *QUESTIONS, *CONTEXT)
    return [name for name in columns_under(keys, table.names) if name != match.answer]


def _opens_with_a_question(chat: object) -> bool:
    return isinstance(chat, list) and any(isinstance(turn, dict) and turn.get("role") == "user" for turn in chat[:2])


def _text_columns(sample: Sample, asked: set[str]) -> list[str]:
    """The columns that could be the text. Single words could: they may be the answers to the prose beside them."""
    sample = {name: cells for name, cells in sample.items() if plain(name) not in asked}
    nested = [name for name, cells in sample.items() if any(map(_nests_text, cells))]
    filled = {
        name: [cell.strip() for cell in cells if isinstance(cell, str) and plain(cell) not in MISSING]
        for name, cells in sample.items()
    }
    strings = {name: cells for name, cells in filled.items() if 2 * sum(map(is_figure, cells)) < len(cells)}
    words = [name for name, cells in strings.items() if _hold_words(name, cells)]
    # An empty column may be where the text should have been, so it keeps a column of labels from being taken.
    has_prose = any(is_prose(cell) for name in words for cell in strings[name])
    if not has_prose and any(cells and not filled[name] for name, cells in sample.items()):
        return nested
    return list(dict.fromkeys([*words, *nested]))


def _hold_words(name: str, cells: list[str]) -> bool:
    if any(map(is_prose, cells)):
        return True
    return not re.search(r"(^|[\W_])id$", plain(name)) and not mostly([bool(NO_WORD.search(cell)) for cell in cells])


def _nests_text(cell: object) -> bool:
    if not isinstance(cell, list):
        return False
    return any(isinstance(item, dict | list) or (isinstance(item, str) and not is_figure(item)) for item in cell[:5])


def _is_flat(sample: Sample, name: str) -> bool:
    cells = sample.get(name, ())
    return not any(isinstance(cell, list) for cell in cells) and not _spell_lists(cells)


def _spell_lists(cells: Sequence[object]) -> bool:
    return mostly([isinstance(cell, str) and bool(SPELLED_LIST.match(cell)) for cell in cells if cell])
