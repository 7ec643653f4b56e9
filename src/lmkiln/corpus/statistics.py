"""What the data report says of the tokens, gathered while they are written."""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.corpus.arrays import as_numpy, join_runs
from lmkiln.corpus.conditions import UNSEEN
from lmkiln.corpus.documents import document_starts, on_side
from lmkiln.corpus.examples import Examples
from lmkiln.corpus.framing import Framing
from lmkiln.corpus.holdout import SIDES
from lmkiln.corpus.tally import LAST_LENGTH_BUCKET, drop_counts
from lmkiln.recipe.tokenizer import SPECIAL_SPELLING
from lmkiln.store.artifact import Counts
from lmkiln.tokenizer.encoder import Encoder
from lmkiln.wording import excerpt


def describe_batch(
    batch: pa.RecordBatch, examples: Examples, kept: np.ndarray, encoder: Encoder, framing: Framing
) -> Counts:
    opens = as_numpy(batch["opens"])[examples.first_rows]
    starts = document_starts(batch)
    first_examples = np.searchsorted(examples.first_rows, starts)
    counted = (opens & kept)[first_examples]
    lengths = np.add.reduceat(np.diff(examples.offsets), first_examples)
    if not batch["closes"][-1].as_py():
        lengths[-1] = 2**LAST_LENGTH_BUCKET
    # A regular expression finds a literal several times as fast as Arrow's plain search.
    spells_end = pc.match_substring_regex(join_runs(batch["text"], starts), rf"\Q{encoder.end_token}\E")
    dropped = examples.first_rows[opens & ~kept]
    return {
        "documents": counted.sum(),
        "text_bytes": examples.text_bytes[kept].sum(),
        "text_tokens": examples.text_tokens[kept].sum(),
        "lengths": _histogram(lengths[counted]),
        "spell_end_token": (as_numpy(spells_end) & kept[first_examples]).sum(),
        **_level_counts(batch, kept, framing),
        **drop_counts("under data.min_unique_tokens", dropped, lambda row: excerpt(batch["text"][row])),
    }


def framing_notes(framing: Framing, encoder: Encoder) -> list[str]:
    """What a template does that its author is unlikely to want."""
    template = (framing.template or "{text}").removesuffix(encoder.end_token)
    notes = [
        f"The template's {spelling} is no special token, so it is read as text. Add it to tokenizer.special_tokens."
        for spelling in dict.fromkeys(re.findall(SPECIAL_SPELLING, template))
        if spelling not in encoder.special_ids
    ]
    if not template.endswith("{text}"):
        notes.append("What follows {text} in the template carries no loss, so the model will not learn to write it.")
    return [*notes, *_tied_percentiles(framing)]


def _tied_percentiles(framing: Framing) -> Iterator[str]:
    for name, condition in framing.conditions.items():
        for (low, cut), (high, next_cut) in pairwise(zip(condition.percentiles, condition.thresholds, strict=False)):
            if cut == next_cut:
                yield f"The percentiles {low:g} and {high:g} of {name} are tied at {cut:.6g}. Use thresholds instead."


def _histogram(lengths: np.ndarray) -> dict[str, int]:
    buckets = np.log2(lengths.clip(1, 2**LAST_LENGTH_BUCKET)).astype(int)
    return {str(bucket): count for bucket, count in enumerate(np.bincount(buckets).tolist()) if count}


def _level_counts(batch: pa.RecordBatch, kept: np.ndarray, framing: Framing) -> Counts:
    counts: Counts = {"levels": {}, "unseen": {}}
    for name, condition in framing.conditions.items():
        indices = condition.level_indices(batch)
        counts["unseen"][name] = (kept & (indices == UNSEEN)).sum()
        counts["levels"][name] = {
            level: {side: (kept & on_side(batch, side) & (indices == index)).sum() for side in SIDES}
            for index, level in enumerate(condition.levels)
        }
    return counts
