"""Counts, lists, quotations and times, as messages put them."""

from collections.abc import Sequence

EXCERPT_CHARACTERS = 60


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 20) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more if names else "nothing"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def excerpt(value: object) -> str:
    text = str(value)
    return repr(text[:EXCERPT_CHARACTERS].encode(errors="replace").decode() + "..." * (len(text) > EXCERPT_CHARACTERS))


def spoken_duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"
