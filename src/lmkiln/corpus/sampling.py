"""A bounded, seeded sample of one side's texts, for training and judging a tokenizer."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from lmkiln.corpus.arrays import as_numpy, lengths_of
from lmkiln.corpus.documents import Part, on_side, parts_of
from lmkiln.corpus.framing import fit_framing
from lmkiln.corpus.holdout import Side, content_hashes, draws
from lmkiln.corpus.messages import MESSAGES, transcripts
from lmkiln.corpus.passages import LONG_LINE_BYTES, cut_passages
from lmkiln.recipe.prompt import Prompt
from lmkiln.store.artifact import Artifact
from lmkiln.store.checksums import value_checksum

# Of a larger corpus, this many shards are drawn and read; more if they hold under so many times the sample.
FEWEST_SHARDS = 256
FEWEST_SAMPLES = 16


def sample_texts(
    documents: Artifact, side: Side, max_bytes: int, seed: int, prompt: Prompt | None = None
) -> Iterator[pa.Array]:
    """About `max_bytes` of text from all over the corpus, each text in its template if there is one."""
    framing = fit_framing(documents, prompt)
    parts, coverage = _parts_to_read(documents, side, max_bytes, seed)
    share = max_bytes / max(coverage * documents.counts[f"{side}_bytes"], 1)
    # Chance may pick a little more than its share, and a text with a million copies far more.
    room = 1.25 * max_bytes
    for batch in (batch for part in parts for batch in part.batches()):
        rows = batch.filter(on_side(batch, side))
        if not len(rows):
            continue
        # A chat template needs the tokenizer that this sample is for.
        rendered = transcripts(rows[MESSAGES], "\n") if framing.is_chat else framing.render(rows)
        texts, hashes = _in_passages(rendered, as_numpy(rows["hash"]))
        growth = lengths_of(texts).sum() / lengths_of(rows["text"]).sum()
        chosen = texts.filter(draws(hashes, seed, "sample") < share / growth)
        sizes = lengths_of(chosen)
        if len(chosen := chosen.filter(np.cumsum(sizes) - sizes < room)):
            yield chosen
        if (room := room - sizes.sum()) <= 0:
            return


def _parts_to_read(documents: Artifact, side: Side, max_bytes: int, seed: int) -> tuple[list[Part], float]:
    """In source order, with their share of the side."""
    parts = parts_of(documents.parts, documents.path)
    parts = [part for part in parts if part.shard.counts["sides"].get(f"{side}_bytes")]
    drawn = sorted(range(len(parts)), key=lambda number: value_checksum([seed, parts[number].shard.checksum]))
    sizes = np.cumsum([parts[number].shard.counts["sides"][f"{side}_bytes"] for number in drawn])
    count = max(FEWEST_SHARDS, int(np.searchsorted(sizes, FEWEST_SAMPLES * max_bytes)) + 1)
    share = sizes[count - 1] / sizes[-1] if count < len(parts) else 1
    return [parts[number] for number in sorted(drawn[:count])], share


def _in_passages(texts: pa.Array, hashes: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """Whole books, as a holdout of one's own leaves them, would make too coarse a sample."""
    if lengths_of(texts).max() <= LONG_LINE_BYTES:
        return texts, hashes
    passages, _ = cut_passages(texts, is_piece=np.zeros(len(texts), bool))
    return passages, content_hashes(passages)
