"""The tokenize stage: each shard's documents become token files on their own."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import as_numpy, bytes_of, join_runs, keep_rows
from lmkiln.data.chats import feedback_of
from lmkiln.data.counts import LAST_LENGTH_BUCKET, add_counts, drop_counts, sum_counts
from lmkiln.data.documents import Documents, Part, document_starts, feedback_in, in_split, parts_of, run_starts
from lmkiln.data.examples import ChatExamples, Examples, document_openers, encode_examples, too_repetitive
from lmkiln.data.executor import batch_done, map_shards
from lmkiln.data.preprocessing import refuse_empty_split
from lmkiln.data.split_rule import SPLITS, SplitName
from lmkiln.data.templates import UNSEEN, PromptFormat, fit_prompt_format, opening_id
from lmkiln.data.tokens import INDEX_ENTRY, TokenFiles, desirable_file, ids_file, index_file, mask_file
from lmkiln.recipe.model import SPECIAL_SPELLING
from lmkiln.recipe.prompt import Prompt
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import excerpt
from lmkiln.store.artifact import Artifact, Composite, Counts
from lmkiln.store.stage import stage
from lmkiln.tokenizer.chat_template import BadChat
from lmkiln.tokenizer.encoder import Encoder, load_encoder

VERSION = 4
UNITS = ("examples", "tokens", "text_bytes")


def describe_batch(
    batch: pa.RecordBatch, examples: Examples, kept: np.ndarray, encoder: Encoder, prompt_format: PromptFormat
) -> Counts:
    opens = document_openers(batch, examples)
    starts = document_starts(batch)
    first_examples = np.searchsorted(examples.first_rows, starts)
    counted = (opens & kept)[first_examples]
    # The examples of one chat repeat each other.
    lengths = (np.maximum if prompt_format.is_chat else np.add).reduceat(np.diff(examples.offsets), first_examples)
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
        **({"template_uses": dict(examples.template_uses)} if isinstance(examples, ChatExamples) else {}),
        **_level_counts(batch, kept, prompt_format),
        **drop_counts("under data.min_unique_tokens", dropped, lambda row: excerpt(batch["text"][row])),
    }


def template_notes(prompt_format: PromptFormat, encoder: Encoder) -> list[str]:
    """What a template does that its author is unlikely to want."""
    template = (prompt_format.template or "{text}").removesuffix(encoder.end_token)
    notes = [
        f"The template's {spelling} is no special token, so it is read as text. Add it to tokenizer.special_tokens."
        for spelling in dict.fromkeys(re.findall(SPECIAL_SPELLING, template))
        if spelling not in encoder.special_ids
    ]
    if not template.endswith("{text}"):
        notes.append("What follows {text} in the template carries no loss, so the model will not learn to write it.")
    return [*notes, *_tied_percentiles(prompt_format)]


def _tied_percentiles(prompt_format: PromptFormat) -> Iterator[str]:
    for name, condition in prompt_format.conditions.items():
        for (low, cut), (high, next_cut) in pairwise(zip(condition.percentiles, condition.thresholds, strict=False)):
            if cut == next_cut:
                yield f"The percentiles {low:g} and {high:g} of {name} are tied at {cut:.6g}. Use thresholds instead."


def _histogram(lengths: np.ndarray) -> dict[str, int]:
    buckets = np.log2(lengths.clip(1, 2**LAST_LENGTH_BUCKET)).astype(int)
    return {str(bucket): count for bucket, count in enumerate(np.bincount(buckets).tolist()) if count}


def _level_counts(batch: pa.RecordBatch, kept: np.ndarray, prompt_format: PromptFormat) -> Counts:
    counts: Counts = {"levels": {}, "unseen": {}}
    for name, condition in prompt_format.conditions.items():
        indices = condition.level_indices(batch)
        counts["unseen"][name] = (kept & (indices == UNSEEN)).sum()
        counts["levels"][name] = {
            level: {
                split_name: (kept & in_split(batch, split_name) & (indices == index)).sum() for split_name in SPLITS
            }
            for index, level in enumerate(condition.levels)
        }
    return counts


@stage("tokenize", VERSION, TokenFiles)
def tokenize(
    documents: Documents, tokenizer: Artifact, prompt: Prompt | None, min_unique_tokens: int = 0, *, out: Path
) -> Composite:
    prompt_format, encoder = fit_prompt_format(documents, prompt), load_encoder(tokenizer.path)
    stop_ids = prompt_format.stop_ids(encoder)
    calls = [(part, tokenizer, prompt_format, min_unique_tokens) for part in parts_of(documents.parts, documents.path)]
    shards = map_shards(tokenize_shard, calls, "Tokenizing", runs_python=prompt_format.is_chat)
    earlier = {name: documents.counts[name] for name in ("documents_in", "dropped")}
    counts = sum_counts([earlier, *(shard.counts for shard in shards)])
    counts["longest"] = {
        split_name: max(shard.counts["longest"][split_name] for shard in shards) for split_name in SPLITS
    }
    refuse_empty_split(counts, "tokens", own_holdout="source" in prompt_format.holdout)
    prompt_format.save(out)
    counts |= {
        "prompted": prompt_format.prompted,
        "is_chat": prompt_format.is_chat,
        "vocab_size": encoder.vocab_size,
        "dtype": np.dtype(encoder.dtype).name,
        "end_id": stop_ids[0],
        "end_token": encoder.end_token,
        "opening_id": opening_id(encoder),
        "thresholds": {name: condition.thresholds for name, condition in prompt_format.conditions.items()},
        "notes": template_notes(prompt_format, encoder),
    }
    if prompt_format.is_chat:
        counts |= {"feedback": feedback_in(documents), "other_end_ids": stop_ids[1:]}
    return Composite(counts, tuple(shards))


@stage("tokenize-shard", VERSION)
def tokenize_shard(
    part: Part, tokenizer: Artifact, framing: PromptFormat, min_unique_tokens: int, *, out: Path
) -> Counts:
    # A stage's argument names are part of its key.
    prompt_format, encoder = framing, load_encoder(tokenizer.path)
    counts: Counts = {"documents": 0} | {f"{split_name}_{unit}": 0 for split_name in SPLITS for unit in UNITS}
    longest = dict.fromkeys(SPLITS, 0)
    for batch in part.batches():
        with naming_places(part, batch):
            examples = encode_examples(batch, run_starts(batch), encoder, prompt_format, in_stream=True)
        kept = ~too_repetitive(batch, examples, min_unique_tokens)
        add_counts(counts, describe_batch(batch, examples, kept, encoder, prompt_format))
        entries = _index_entries(batch, examples)
        for split_name in SPLITS:
            chosen = kept & in_split(batch, split_name)[examples.first_rows] & (entries["length"] > 0)
            add_counts(counts, _append(out, split_name, keep_rows(examples.packed, chosen), entries[chosen], counts))
            longest[split_name] = int(entries["length"][chosen].max(initial=longest[split_name]))
            if prompt_format.is_chat:
                with mask_file(out, split_name).open("ab") as masks:
                    masks.write(examples.loss_mask()[np.repeat(chosen, entries["length"])].data)
            if feedback_of(batch) != "none":
                with desirable_file(out, split_name).open("ab") as flags:
                    flags.write(examples.desirable[chosen].data)
        batch_done(len(bytes_of(batch["text"])))
    return counts | {"longest": longest}


@contextmanager
def naming_places(part: Part, batch: pa.RecordBatch) -> Iterator[None]:
    try:
        yield
    except BadChat as error:
        raise KilnError(f"{part.place_of(batch['hash'][error.row].as_py())}: {error}") from None


def _index_entries(batch: pa.RecordBatch, examples: Examples) -> np.ndarray:
    entries = np.zeros(len(examples.first_rows), INDEX_ENTRY)
    entries["hash"] = as_numpy(batch["hash"])[examples.first_rows]
    entries["length"], entries["bytes"] = np.diff(examples.offsets), examples.text_bytes
    entries["text_start"], entries["text_stop"] = examples.text_start, examples.text_stop
    return entries


def _append(folder: Path, split_name: SplitName, packed: pa.Array, entries: np.ndarray, so_far: Counts) -> Counts:
    entries["stop"] = so_far[f"{split_name}_tokens"] + np.cumsum(entries["length"], dtype=np.int64)
    with ids_file(folder, split_name).open("ab") as ids, index_file(folder, split_name).open("ab") as index:
        ids.write(bytes_of(packed).data)
        index.write(entries.tobytes())
    amounts = len(entries), entries["length"].sum(), entries["bytes"].sum()
    return {f"{split_name}_{unit}": amount for unit, amount in zip(UNITS, amounts, strict=True)}
