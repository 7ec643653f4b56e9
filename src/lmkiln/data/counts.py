"""Counts that add up over batches and shards."""

from collections.abc import Callable, Iterable

import numpy as np

from lmkiln.store.artifact import Counts

EXAMPLES_KEPT = 3
# Bucket n of the length histogram holds lengths from 2**n up to twice that. The last one is open.
LAST_LENGTH_BUCKET = 18


def add_counts(total: Counts, more: Counts) -> Counts:
    """Numbers add up, mappings do by key, and a list keeps its first few examples."""
    for name, value in more.items():
        if isinstance(value, dict):
            add_counts(total.setdefault(name, {}), value)
        elif isinstance(value, list):
            total[name] = [*total.get(name, []), *value][:EXAMPLES_KEPT]
        else:
            total[name] = total.get(name, 0) + int(value)
    return total


def sum_counts(parts: Iterable[Counts]) -> Counts:
    total: Counts = {}
    for counts in parts:
        add_counts(total, counts)
    return total


def drop_counts(reason: str, rows: np.ndarray, describe: Callable[[int], str]) -> Counts:
    examples = [describe(row) for row in rows[:EXAMPLES_KEPT].tolist()]
    return {"dropped": {reason: {"count": len(rows), "examples": examples}}} if len(rows) else {}


def describe_drops(counts: Counts) -> list[str]:
    drops = counts.get("dropped", {}).items()
    return [f"Dropped {drop['count']:,} ({reason}), such as {drop['examples'][0]}" for reason, drop in drops]


def describe_edits(counts: Counts) -> list[str]:
    """What the filters did to documents that they kept."""
    return [
        f"{what}: {edit['count']:,}" + "".join(f", such as {example}" for example in edit["examples"][:1])
        for what, edit in counts.get("edited", {}).items()
    ]
