"""What a reader is asked for, and what it does about broken input."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from lmkiln.corpus.readers.report import ReadReport
from lmkiln.corpus.readers.rows import MAX_RECORD_BYTES
from lmkiln.errors import KilnError
from lmkiln.recipe.reading import Reading


@dataclass(frozen=True)
class Fault:
    label: str
    """What the report counts it under."""
    cause: str
    way_out: str = "Repair it"


SURROGATES = Fault("records with invalid Unicode", "the text holds half of a surrogate pair, which is no character")


class BrokenFile(Exception):
    """Nothing more can be read from this file."""

    def __init__(self, place: str, cause: str, way_out: str = "Repair it") -> None:
        self.place, self.fault = place, Fault("broken files, or the rest of them", cause, way_out)


@dataclass(frozen=True)
class Request:
    reading: Reading
    columns: Sequence[str]
    numeric: Collection[str]
    report: ReadReport

    def broken(self, place: str, fault: Fault) -> None:
        """Returns only if the user chose to skip what is broken."""
        if self.reading.on_error == "stop":
            raise KilnError(
                f"{place}: {fault.cause}.\n{fault.way_out}, or leave it out with data.on_error=skip."
            ) from None
        self.report.skipped(fault.label, place)

    def undecodable(self, what: str) -> Fault:
        return Fault(
            f"{what} that do not decode",
            f"the text is not valid {self.reading.encoding or 'UTF-8'}",
            "Name the encoding, as in data.encoding=cp1252",
        )


def too_large(place: str) -> KilnError:
    return KilnError(f"{place}: this line or record is over the limit of {MAX_RECORD_BYTES >> 20} MB. Split it up.")
