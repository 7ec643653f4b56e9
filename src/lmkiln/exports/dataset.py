"""A recipe's tokens as a DatasetDict, with the tokenizer beside it."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import as_numpy, join_rows, join_runs, keep_rows, lengths_of
from lmkiln.data.chats import MESSAGES, chats_of
from lmkiln.data.counts import add_counts
from lmkiln.data.documents import column_field, in_split
from lmkiln.data.examples import ChatExamples, Examples, encode_examples
from lmkiln.data.inspection import KeptDocuments
from lmkiln.data.report import describe_documents
from lmkiln.data.split_rule import SplitName
from lmkiln.data.templates import PROMPT_FORMAT_FILE, PromptFormat
from lmkiln.exports.destination import scratch_in
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.progress import progress
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.tokenizer.encoder import Encoder, load_encoder

NO_LOSS = -100
OWN_COLUMNS = ("input_ids", "attention_mask", "labels", "prompt", "text")

SPLITS: dict[str, SplitName] = {"train": "train", "test": "holdout"}
DATASET_FILE = "dataset_dict.json"


@dataclass(frozen=True)
class Spans:
    """For each row, its example and the stretch of all the examples' ids that it holds."""

    owners: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


def dataset_rows(
    batch: pa.RecordBatch,
    split_name: SplitName,
    encoder: Encoder,
    prompt_format: PromptFormat,
    pad_to: int | None,
    counts: Counts,
    spells_chats: bool = False,
) -> pa.Table | None:
    if not (chosen := in_split(batch, split_name)).any():
        return None
    starts = np.flatnonzero(np.diff(np.cumsum(as_numpy(batch["opens"]))[chosen], prepend=-1))
    batch = keep_rows(batch, chosen)
    examples = encode_examples(batch, starts, encoder, prompt_format)
    spans = _spans(examples, pad_to, prompt_format.prompted, counts)
    texts = (
        pa.array(examples.texts(encoder), pa.large_string())
        if isinstance(examples, ChatExamples)
        else join_runs(batch["text"], starts)
    )
    beside = _chat_columns(batch, spells_chats) if prompt_format.is_chat else _prompt_columns(batch, prompt_format)
    return pa.table(
        _token_columns(examples, spans, pad_to, encoder.end_id)
        | {"text": texts.take(spans.owners) if prompt_format.prompted else _row_texts(texts, examples, spans, encoder)}
        | {name: column.take(examples.first_rows[spans.owners]) for name, column in beside.items()}
    )


def _spans(examples: Examples, pad_to: int | None, prompted: bool, counts: Counts) -> Spans:
    starts, lengths = examples.offsets[:-1], np.diff(examples.offsets)
    if prompted:
        # Whatever trains on labels would learn a rejected answer as any other.
        kept, room = examples.desirable, pad_to or lengths.max()
        # An example is cut, and so loses its end token: it is never taught to end where it was cut.
        fits = kept & (examples.text_start < room)
        lost = {"cut": fits & (lengths > room), "without_room": kept & ~fits, "undesirable": ~kept}
        add_counts(counts, {name: which.sum() for name, which in lost.items() if pad_to or which.any()})
        return Spans(np.flatnonzero(fits), starts[fits], lengths[fits].clip(max=room))
    if not pad_to:
        return Spans(np.arange(len(starts)), starts, lengths)
    rows = -(-lengths // pad_to)
    owners = np.repeat(np.arange(len(starts)), rows)
    within = (np.arange(len(owners)) - (np.cumsum(rows) - rows)[owners]) * pad_to
    return Spans(owners, starts[owners] + within, (lengths[owners] - within).clip(max=pad_to))


def _token_columns(examples: Examples, spans: Spans, pad_to: int | None, pad_id: int) -> dict[str, pa.Array]:
    ids, has_loss, offsets = examples.ids.astype(np.int32), examples.loss_mask(), examples.offsets
    if not pad_to and len(spans.owners) < len(examples.packed):
        kept = np.repeat(np.isin(np.arange(len(examples.packed)), spans.owners), np.diff(offsets))
        ids, has_loss, offsets = ids[kept], has_loss[kept], np.append(0, np.cumsum(spans.lengths))
    is_real = np.ones(len(ids), bool)
    if pad_to:
        is_real = (np.arange(pad_to) < spans.lengths[:, None]).ravel()
        positions = (spans.starts[:, None] + np.arange(pad_to)).ravel() * is_real
        ids, has_loss = np.where(is_real, ids[positions], pad_id), is_real & has_loss[positions]
        offsets = np.arange(len(spans.starts) + 1) * pad_to
    columns = {"input_ids": ids, "attention_mask": is_real.view(np.int8), "labels": np.where(has_loss, ids, NO_LOSS)}
    return {name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()}


def _row_texts(texts: pa.Array, examples: Examples, spans: Spans, encoder: Encoder) -> pa.Array:
    """Where a document continues in the next row, each row's text is decoded from its tokens."""
    is_part = np.bincount(spans.owners)[spans.owners] > 1
    ids, in_text = examples.ids, examples.in_text()
    parts = map(slice, spans.starts[is_part], (spans.starts + spans.lengths)[is_part])
    decoded = pa.array([encoder.decode(ids[part][in_text[part]]) for part in parts], texts.type)
    return pa.concat_arrays([texts, decoded]).take(np.where(is_part, len(texts) + np.cumsum(is_part) - 1, spans.owners))


def _chat_columns(batch: pa.RecordBatch, as_json: bool) -> dict[str, pa.Array]:
    """No Arrow type holds every tool and call, so a corpus with more than plain messages has them as JSON."""
    if not as_json:
        return {MESSAGES: batch[MESSAGES]}
    parts = zip((MESSAGES, "tools"), zip(*chats_of(batch[MESSAGES]), strict=True), strict=True)
    return {name: pa.array([json.dumps(each or [], ensure_ascii=False) for each in values]) for name, values in parts}


def _prompt_columns(batch: pa.RecordBatch, prompt_format: PromptFormat) -> dict[str, pa.Array]:
    """The prompt, each placeholder's value, and the scores behind the conditions."""
    values = prompt_format.values_of(batch)
    scores = {
        each.column: batch[column_field(each.column)] for each in prompt_format.conditions.values() if each.thresholds
    }
    columns = values | {
        f"{name}_score" if name in prompt_format.conditions else name: score for name, score in scores.items()
    }
    prompts = join_rows(*prompt_format.around_text(values)[0], pa.repeat(pa.scalar("", pa.large_string()), len(batch)))
    return {"prompt": prompts} | {f"{name}_" if name in OWN_COLUMNS else name: item for name, item in columns.items()}


def check_export(out: Path, pad_to: int | None) -> None:
    """Only an earlier export is replaced."""
    if pad_to is not None and pad_to < 2:
        raise KilnError(f"Rows of {pad_to} tokens hold nothing to learn. Pad to at least 2.")
    is_export = (out / DATASET_FILE).exists() and (out / PROMPT_FORMAT_FILE).exists()
    if out.is_dir() and any(not path.name.startswith(".") for path in out.iterdir()) and not is_export:
        raise KilnError(f"{out} already holds other files. Name a new or an empty folder with --out.")


def export_dataset(kept: KeptDocuments, tokenizer: Artifact, out: Path, pad_to: int | None = None) -> Counts:
    check_export(out, pad_to)
    documents, prompt_format = kept.documents, kept.prompt_format
    with scratch_in(out) as scratch:
        counts = _write_splits(kept, load_encoder(tokenizer.path), pad_to, scratch)
        if not counts["rows"]["train"]:
            raise KilnError("No example is left to train on. Raise --pad-to, or lower data.min_unique_tokens.")
        _save_dataset(scratch, scratch / "export")
        shutil.copytree(tokenizer.path, scratch / "export", dirs_exist_ok=True, copy_function=shutil.copyfile)
        prompt_format.save(scratch / "export")
        for path in list((scratch / "export").iterdir()):
            shutil.rmtree(out / path.name, ignore_errors=True)
            path.replace(out / path.name)
    return {"path": str(out), "pad_to": pad_to, **counts, "notes": describe_documents(documents)}


def describe_dataset(result: Counts) -> list[str]:
    findings = {
        "repetitive": "Dropped {:,} documents under data.min_unique_tokens.",
        "cut": "Cut {:,} examples that are longer than --pad-to. They have no end token.",
        "undesirable": "Left out {:,} answers that are rejected or labelled false.",
        "without_room": "Dropped {:,} examples whose prompt alone fills --pad-to.",
    }
    size = f"of {result['pad_to']:,}" if result["pad_to"] else f"of up to {result['longest_row']:,}"
    return [
        *result["notes"],
        *(line.format(result[name]) for name, line in findings.items() if result.get(name)),
        f"Wrote {result['rows']['train']:,} train and {result['rows']['test']:,} test rows {size} tokens "
        f"to {result['path']}",
    ]


def _write_splits(kept: KeptDocuments, encoder: Encoder, pad_to: int | None, folder: Path) -> Counts:
    documents, prompt_format = kept.documents, kept.prompt_format
    counts: Counts = {"rows": dict.fromkeys(SPLITS, 0), "longest_row": 0, "repetitive": documents.documents}
    writers: dict[str, pa.RecordBatchStreamWriter] = {}
    total, spells_chats = documents.text_bytes, bool(documents.counts.get("entries"))
    with ExitStack() as stack, progress("Exporting", total / 1e6, "MB") as work:
        for _, batch in kept.batches():
            counts["repetitive"] -= batch["opens"].true_count
            for split, split_name in SPLITS.items():
                if rows := dataset_rows(batch, split_name, encoder, prompt_format, pad_to, counts, spells_chats):
                    # Both at once, so that an empty split has its columns too.
                    writers = writers or {
                        name: stack.enter_context(pa.ipc.new_stream(folder / name, rows.schema)) for name in SPLITS
                    }
                    writers[split].write_table(rows)
                    add_counts(counts, {"rows": {split: len(rows)}})
                    longest = pc.max(pc.list_value_length(rows["input_ids"])).as_py()
                    counts["longest_row"] = max(counts["longest_row"], longest)
            work.advance(lengths_of(batch["text"]).sum() / 1e6)
    return counts


def _save_dataset(splits: Path, folder: Path) -> None:
    """`datasets` saves each split without its rows, and ours then take the place of the empty table, uncopied."""
    import datasets

    datasets.disable_progress_bars()
    empty = {name: datasets.Dataset.from_file(str(splits / name)).select([]) for name in SPLITS}
    datasets.DatasetDict(empty).save_to_disk(folder, num_shards=dict.fromkeys(SPLITS, 1))
    for name in SPLITS:
        (table,) = (folder / name).glob("*.arrow")
        (splits / name).replace(table)
