"""builtin://captions: made-up captions whose scores show in their words."""

import random
import re
from pathlib import Path
from typing import TYPE_CHECKING

from lmkiln.recipe.data import Origin
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.source import Found
from lmkiln.store.artifact import Counts
from lmkiln.store.stage import stage

if TYPE_CHECKING:
    import pyarrow as pa


SYNTHETIC_VERSION = 1
IMAGES = 1200
CAPTIONS_PER_IMAGE = 5

# The image's quality picks the opening, and its aesthetics the adjective.
OPENINGS = {"low": ["blurry", "grainy"], "medium": ["plain", "casual"], "high": ["sharp", "crisp"]}
ADJECTIVES = {"low": ["dull", "shabby"], "medium": ["typical", "common"], "high": ["lovely", "graceful"]}
SUBJECTS = ["dog", "cat", "horse", "bird", "sheep", "cow", "zebra", "giraffe", "bear", "man", "woman", "child"]
# Similarity picks the detail: the subject alone, with an action, or with an action and a place.
ACTIONS = ["standing", "resting", "walking", "eating", "playing", "sleeping"]
PLACES = ["in a field", "on a beach", "near a fence", "under a tree", "by a river", "on a street"]

CAPTIONS = "builtin://captions"
FILE_NAME = "captions.parquet"


def synthetic_captions() -> "pa.Table":
    import pyarrow as pa

    draw = random.Random(0)
    rows = []
    for image in range(IMAGES):
        subject, aesthetics, quality = draw.choice(SUBJECTS), draw.random(), draw.random()
        for _ in range(CAPTIONS_PER_IMAGE):
            similarity = draw.random()
            text = _caption(draw, subject, _level(similarity), _level(aesthetics), _level(quality))
            scores = {"faiss_sim": similarity / 2, "aesthetics": 3 + 4 * aesthetics, "IQAs": 1 + 4 * quality}
            rows.append({"texts": text, "image_ids": image, **scores})
    return pa.Table.from_pylist(rows)


def levels_shown(caption: str) -> dict[str, str] | None:
    """The levels that a caption's words stand for, or None if it is not built like the generated ones."""
    pattern = rf"A (\w+) photo of a (\w+) (?:{'|'.join(SUBJECTS)})( (?:{'|'.join(ACTIONS)})( \w+ a \w+)?)?\.?"
    if not (match := re.fullmatch(pattern, caption.strip())):
        return None
    opening, adjective, action, place = match.groups()
    return {
        "sim": "high" if place else "medium" if action else "low",
        "aes": next((level for level, words in ADJECTIVES.items() if adjective in words), ""),
        "iqa": next((level for level, words in OPENINGS.items() if opening in words), ""),
    }


def _level(score: float) -> str:
    return "low" if score <= 0.33 else "medium" if score <= 0.66 else "high"


def _caption(draw: random.Random, subject: str, similarity: str, aesthetics: str, quality: str) -> str:
    words = ["A", draw.choice(OPENINGS[quality]), "photo of a", draw.choice(ADJECTIVES[aesthetics]), subject]
    if similarity != "low":
        words.append(draw.choice(ACTIONS))
    if similarity == "high":
        words.append(draw.choice(PLACES))
    return " ".join(words) + "."


def find_builtin(location: str, origin: Origin) -> Found:
    if location != CAPTIONS:
        raise KilnError(f"{location} is not built in. The one built-in source is {CAPTIONS}.")
    artifact = _write_captions(SYNTHETIC_VERSION)
    note = f"{CAPTIONS} is synthetic: generated captions and scores, which describe no real image."
    return Found.on_disk({FILE_NAME: artifact.path / FILE_NAME}, notes=[note], artifacts=[artifact])


@stage("builtin", version=1)
def _write_captions(captions_version: int, *, out: Path) -> Counts:
    import pyarrow.parquet as pq

    pq.write_table(synthetic_captions(), out / FILE_NAME)
    return {}
