"""What reading chose, passed over and skipped."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from lmkiln.printable import printable
from lmkiln.wording import listed, shortened

MOST_EXAMPLES = 50
MOST_SHOWN = 10
MOST_COLUMNS_SHOWN = 200
# Section, then what happened, then {"count": ..., "examples": [places]}.
ReadCounts = dict[str, dict[str, dict[str, Any]]]


@dataclass
class ReadReport:
    tallies: ReadCounts = field(default_factory=dict)

    def chose(self, choice: str, file: str) -> None:
        self.add("chosen", choice, 1, [file])

    def passed_over(self, what: str, place: str, count: int = 1) -> None:
        """For what holds no document, such as a title or an empty row."""
        self.add("passed_over", what, count, [place])

    def skipped(self, what: str, place: str) -> None:
        """For what is broken, and would have stopped the run but for data.on_error."""
        self.add("skipped", what, 1, [place])

    def unused(self, column: str, file: str) -> None:
        name = column.encode(errors="replace").decode()
        self.tallies.setdefault("unused", {}).setdefault(name, {"count": 1, "examples": [file]})

    def left_empty(self, column: str, first_place: str, count: int) -> None:
        self.add("empty", column, count, [first_place])

    def add(self, section: str, what: str, count: int, examples: list[str]) -> None:
        tally = self.tallies.setdefault(section, {}).setdefault(what, {"count": 0, "examples": []})
        tally["count"] += count
        tally["examples"] += examples[: MOST_EXAMPLES - len(tally["examples"])]

    def counts(self) -> ReadCounts:
        return self.tallies


def merge_read_counts(reports: Iterable[ReadCounts]) -> ReadCounts:
    merged = ReadReport()
    for counts in reports:
        for section, tallies in counts.items():
            for what, tally in tallies.items():
                merged.add(section, what, tally["count"], tally["examples"])
    return merged.counts()


def describe_reading(counts: ReadCounts) -> list[str]:
    choices = sorted(counts.get("chosen", {}).items(), key=lambda item: -item[1]["count"])
    lines = [f"Read {_files(tally)} as {choice}." for choice, tally in choices[:MOST_SHOWN]]
    if rest := sum(tally["count"] for _, tally in choices[MOST_SHOWN:]):
        lines.append(f"Read {rest:,} more files in other ways.")
    if unused := [printable(shortened(name, 80)) for name in counts.get("unused", {})]:
        lines.append(f"Columns and keys that were not used: {listed(unused, MOST_COLUMNS_SHOWN)}.")
    for column, tally in counts.get("empty", {}).items():
        lines.append(f"{column} is empty in {tally['count']:,} of the rows, such as {tally['examples'][0]}.")
    for section, verb in (("passed_over", "Passed over"), ("skipped", "Skipped")):
        lines += [f"{verb} {what}: {_places(tally)}." for what, tally in counts.get(section, {}).items()]
    return lines


def _files(tally: dict[str, Any]) -> str:
    return tally["examples"][0] if tally["count"] == 1 else f"{tally['count']:,} files"


def _places(tally: dict[str, Any]) -> str:
    shown = tally["examples"][:MOST_SHOWN]
    return f"{tally['count']:,} ({'; '.join(shown)}{'; ...' if len(tally['examples']) > len(shown) else ''})"
