"""Scores a candidate and a champion on the same text, which neither they nor their ancestors trained on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from lmkiln.corpus.common_text import CommonText
from lmkiln.corpus.held_out import rows_checksum
from lmkiln.corpus.holdout_rules import HoldoutRule
from lmkiln.errors import KilnError, first_line
from lmkiln.evaluation.contender import Contender
from lmkiln.evaluation.scores import FEWEST_TEXTS, Comparison, NotComparable, Scores, compare
from lmkiln.store.artifact import Artifact
from lmkiln.store.room import DiskFull

# The reason becomes a tag in MLflow, whose length is limited.
MOST_CHARACTERS = 500


def duel(
    candidate: Contender,
    champion: Contender,
    evaluation: Artifact,
    text: CommonText,
    rules: Sequence[HoldoutRule],
    device: str,
) -> Comparison:
    """`rules` begin with the champion's own. `evaluation` is the candidate's, and serves if it is of the same rows."""
    rows = common_rows(text, rules)
    with _or_not_comparable("it cannot be scored on today's data"):
        rows, champion_rows = text.for_template(rows, champion.framing, rules[0])
        _require_enough(rows)
        sizes = text.held_out.sizes(rows)
        theirs = champion.score(champion_rows, sizes, device)
    is_scored = rows_checksum(rows) == evaluation.counts["rows"]
    return compare(Scores(**evaluation.counts["scores"]) if is_scored else candidate.score(rows, sizes, device), theirs)


def common_rows(text: CommonText, rules: Sequence[HoldoutRule]) -> pa.RecordBatch:
    with _or_not_comparable("today's data cannot be read as it was for earlier versions"):
        rows = text.rows(rules)
    _require_enough(rows)
    return rows


def _require_enough(rows: pa.RecordBatch | None) -> None:
    if (count := len(rows["hash"].unique()) if rows else 0) < FEWEST_TEXTS:
        raise NotComparable(f"that takes {FEWEST_TEXTS} texts that both kept out of training, not {count}")


@contextmanager
def _or_not_comparable(reason: str) -> Iterator[None]:
    try:
        yield
    except DiskFull:
        raise
    except KilnError as error:
        cause = first_line(error)[:MOST_CHARACTERS].rstrip(".")
        raise NotComparable(f"{reason} ({cause})") from error
