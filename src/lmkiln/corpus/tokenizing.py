"""The tokenize stage: each shard's documents become token files on their own."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from lmkiln.corpus.arrays import as_numpy, bytes_of, keep_rows
from lmkiln.corpus.documents import Part, on_side, parts_of, run_starts
from lmkiln.corpus.examples import Examples, encode_examples, too_repetitive
from lmkiln.corpus.fan_out import batch_done, map_shards
from lmkiln.corpus.framing import Framing, fit_framing, opening_id
from lmkiln.corpus.holdout import SIDES, Side
from lmkiln.corpus.preprocessing import refuse_empty_side
from lmkiln.corpus.statistics import describe_batch, framing_notes
from lmkiln.corpus.tally import add_counts, sum_counts
from lmkiln.corpus.tokens import INDEX_ENTRY, ids_file, index_file, mask_file
from lmkiln.recipe.prompt import Prompt
from lmkiln.store.artifact import Artifact, Composite, Counts
from lmkiln.store.stage import stage
from lmkiln.tokenizer.encoder import load_encoder

VERSION = 3
UNITS = ("examples", "tokens", "text_bytes")


@stage("tokenize", VERSION)
def tokenize(
    documents: Artifact, tokenizer: Artifact, prompt: Prompt | None, min_unique_tokens: int = 0, *, out: Path
) -> Composite:
    framing, encoder = fit_framing(documents, prompt), load_encoder(tokenizer.path)
    stop_id = framing.stop_id(encoder)
    calls = [(part, tokenizer, framing, min_unique_tokens) for part in parts_of(documents.parts, documents.path)]
    shards = map_shards(tokenize_shard, calls, "Tokenizing", runs_python=framing.is_chat)
    earlier = {name: documents.counts[name] for name in ("documents_in", "dropped")}
    counts = sum_counts([earlier, *(shard.counts for shard in shards)])
    counts["longest"] = {side: max(shard.counts["longest"][side] for shard in shards) for side in SIDES}
    refuse_empty_side(counts, "tokens", own_holdout="source" in framing.holdout)
    framing.save(out)
    counts |= {
        "prompted": framing.prompted,
        "is_chat": framing.is_chat,
        "vocab_size": encoder.vocab_size,
        "dtype": np.dtype(encoder.dtype).name,
        "end_id": stop_id,
        "end_token": encoder.end_token,
        "opening_id": opening_id(encoder),
        "thresholds": {name: condition.thresholds for name, condition in framing.conditions.items()},
        "notes": framing_notes(framing, encoder),
    }
    return Composite(counts, tuple(shards))


@stage("tokenize-shard", VERSION)
def tokenize_shard(part: Part, tokenizer: Artifact, framing: Framing, min_unique_tokens: int, *, out: Path) -> Counts:
    encoder = load_encoder(tokenizer.path)
    counts: Counts = {"documents": 0} | {f"{side}_{unit}": 0 for side in SIDES for unit in UNITS}
    longest = dict.fromkeys(SIDES, 0)
    for batch in part.batches():
        examples = encode_examples(batch, run_starts(batch), encoder, framing, in_stream=True)
        kept = ~too_repetitive(batch, examples, min_unique_tokens)
        add_counts(counts, describe_batch(batch, examples, kept, encoder, framing))
        entries = _index_entries(batch, examples)
        for side in SIDES:
            chosen = kept & on_side(batch, side)[examples.first_rows] & (entries["length"] > 0)
            add_counts(counts, _append(out, side, keep_rows(examples.packed, chosen), entries[chosen], counts))
            longest[side] = int(entries["length"][chosen].max(initial=longest[side]))
            if framing.is_chat:
                with mask_file(out, side).open("ab") as masks:
                    masks.write(examples.loss_mask()[np.repeat(chosen, entries["length"])].data)
        batch_done(len(bytes_of(batch["text"])))
    return counts | {"longest": longest}


def _index_entries(batch: pa.RecordBatch, examples: Examples) -> np.ndarray:
    entries = np.zeros(len(examples.first_rows), INDEX_ENTRY)
    entries["hash"] = as_numpy(batch["hash"])[examples.first_rows]
    entries["length"], entries["bytes"] = np.diff(examples.offsets), examples.text_bytes
    entries["text_start"], entries["text_stop"] = examples.text_start, examples.text_stop
    return entries


def _append(folder: Path, side: Side, packed: pa.Array, entries: np.ndarray, so_far: Counts) -> Counts:
    entries["stop"] = so_far[f"{side}_tokens"] + np.cumsum(entries["length"], dtype=np.int64)
    with ids_file(folder, side).open("ab") as ids, index_file(folder, side).open("ab") as index:
        ids.write(bytes_of(packed).data)
        index.write(entries.tobytes())
    amounts = len(entries), entries["length"].sum(), entries["bytes"].sum()
    return {f"{side}_{unit}": amount for unit, amount in zip(UNITS, amounts, strict=True)}
