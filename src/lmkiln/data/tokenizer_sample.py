"""A bounded, seeded sample of one split's texts, for training and judging a tokenizer."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from lmkiln.data.arrays import as_numpy, lengths_of
from lmkiln.data.chats import MESSAGES, transcripts
from lmkiln.data.documents import Documents, Part, in_split, parts_of
from lmkiln.data.split_rule import LONG_LINE_BYTES, SplitName, content_hashes, cut_passages, draws
from lmkiln.data.templates import fit_prompt_format
from lmkiln.recipe.prompt import Prompt
from lmkiln.store.checksums import value_checksum

# Of a larger corpus, this many shards are drawn and read; more if they hold under so many times the sample.
FEWEST_SHARDS = 256
FEWEST_SAMPLES = 16


def sample_texts(
    documents: Documents, split_name: SplitName, max_bytes: int, seed: int, prompt: Prompt | None = None
) -> Iterator[pa.Array]:
    """About `max_bytes` of text from all over the corpus, each text in its template if there is one."""
    prompt_format = fit_prompt_format(documents, prompt)
    parts, coverage = _parts_to_read(documents, split_name, max_bytes, seed)
    share = max_bytes / max(coverage * documents.counts[f"{split_name}_bytes"], 1)
    # Chance may pick a little more than its share, and a text with a million copies far more.
    room = 1.25 * max_bytes
    for batch in (batch for part in parts for batch in part.batches()):
        rows = batch.filter(in_split(batch, split_name))
        if not len(rows):
            continue
        # A chat template needs the tokenizer that this sample is for.
        rendered = transcripts(rows[MESSAGES], "\n") if prompt_format.is_chat else prompt_format.render(rows)
        texts, hashes = _in_passages(rendered, as_numpy(rows["hash"]))
        growth = lengths_of(texts).sum() / lengths_of(rows["text"]).sum()
        chosen = texts.filter(draws(hashes, seed, "sample") < share / growth)
        sizes = lengths_of(chosen)
        if len(chosen := chosen.filter(np.cumsum(sizes) - sizes < room)):
            yield chosen
        if (room := room - sizes.sum()) <= 0:
            return


def _parts_to_read(documents: Documents, split_name: SplitName, max_bytes: int, seed: int) -> tuple[list[Part], float]:
    """In source order, with their share of the side."""
    parts = parts_of(documents.parts, documents.path)
    parts = [part for part in parts if part.shard.counts["sides"].get(f"{split_name}_bytes")]
    drawn = sorted(range(len(parts)), key=lambda number: value_checksum([seed, parts[number].shard.checksum]))
    sizes = np.cumsum([parts[number].shard.counts["sides"][f"{split_name}_bytes"] for number in drawn])
    count = max(FEWEST_SHARDS, int(np.searchsorted(sizes, FEWEST_SAMPLES * max_bytes)) + 1)
    share = sizes[count - 1] / sizes[-1] if count < len(parts) else 1
    return [parts[number] for number in sorted(drawn[:count])], share


def _in_passages(texts: pa.Array, hashes: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """Whole books, as a holdout of one's own leaves them, would make too coarse a sample."""
    if lengths_of(texts).max() <= LONG_LINE_BYTES:
        return texts, hashes
    passages, _ = cut_passages(texts, is_piece=np.zeros(len(texts), bool))
    return passages, content_hashes(passages)
