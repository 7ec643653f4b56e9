"""A recipe's tokens as a DatasetDict, with the tokenizer beside it."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.corpus.arrays import lengths_of
from lmkiln.corpus.framing import FRAMING_FILE, Framing, fit_framing
from lmkiln.corpus.holdout import Side
from lmkiln.corpus.report import describe_documents
from lmkiln.corpus.tally import add_counts
from lmkiln.corpus.viewing import small_batches
from lmkiln.errors import KilnError
from lmkiln.exports.dataset_rows import dataset_rows
from lmkiln.exports.destination import scratch_in
from lmkiln.progress import progress
from lmkiln.recipe.prompt import Prompt
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.tokenizer.encoder import load_encoder

SPLITS: dict[str, Side] = {"train": "train", "test": "holdout"}
DATASET_FILE = "dataset_dict.json"


def check_export(out: Path, pad_to: int | None) -> None:
    """Only an earlier export is replaced."""
    if pad_to is not None and pad_to < 2:
        raise KilnError(f"Rows of {pad_to} tokens hold nothing to learn. Pad to at least 2.")
    is_export = (out / DATASET_FILE).exists() and (out / FRAMING_FILE).exists()
    if out.is_dir() and any(not path.name.startswith(".") for path in out.iterdir()) and not is_export:
        raise KilnError(f"{out} already holds other files. Name a new or an empty folder with --out.")


def export_dataset(
    documents: Artifact,
    tokenizer: Artifact,
    prompt: Prompt | None,
    out: Path,
    pad_to: int | None = None,
    min_unique_tokens: int = 0,
) -> Counts:
    check_export(out, pad_to)
    framing = fit_framing(documents, prompt)
    with scratch_in(out) as scratch:
        counts = _write_splits(documents, tokenizer, framing, pad_to, min_unique_tokens, scratch)
        if not counts["rows"]["train"]:
            raise KilnError("No example is left to train on. Raise --pad-to, or lower data.min_unique_tokens.")
        _save_dataset(scratch, scratch / "export")
        shutil.copytree(tokenizer.path, scratch / "export", dirs_exist_ok=True, copy_function=shutil.copyfile)
        framing.save(scratch / "export")
        for path in list((scratch / "export").iterdir()):
            shutil.rmtree(out / path.name, ignore_errors=True)
            path.replace(out / path.name)
    return {"path": str(out), "pad_to": pad_to, **counts, "notes": describe_documents(documents)}


def describe_dataset(result: Counts) -> list[str]:
    findings = {
        "repetitive": "Dropped {:,} documents under data.min_unique_tokens.",
        "cut": "Cut {:,} examples that are longer than --pad-to. They have no end token.",
        "without_room": "Dropped {:,} examples whose prompt alone fills --pad-to.",
    }
    size = f"of {result['pad_to']:,}" if result["pad_to"] else f"of up to {result['longest_row']:,}"
    return [
        *result["notes"],
        *(line.format(result[name]) for name, line in findings.items() if result.get(name)),
        f"Wrote {result['rows']['train']:,} train and {result['rows']['test']:,} test rows {size} tokens "
        f"to {result['path']}",
    ]


def _write_splits(
    documents: Artifact, tokenizer: Artifact, framing: Framing, pad_to: int | None, min_unique_tokens: int, folder: Path
) -> Counts:
    encoder = load_encoder(tokenizer.path)
    counts: Counts = {"rows": dict.fromkeys(SPLITS, 0), "longest_row": 0, "repetitive": documents.counts["documents"]}
    writers: dict[str, pa.RecordBatchStreamWriter] = {}
    total = documents.counts["train_bytes"] + documents.counts["holdout_bytes"]
    with ExitStack() as stack, progress("Exporting", total / 1e6, "MB") as work:
        for batch in small_batches(documents, framing, encoder, min_unique_tokens):
            counts["repetitive"] -= batch["opens"].true_count
            for split, side in SPLITS.items():
                if rows := dataset_rows(batch, side, encoder, framing, pad_to, counts):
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
