"""GPT-J training records: documents, each with its end token, as one stream cut into rows."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow.compute as pc

from lmkiln.corpus.arrays import as_numpy, bytes_of, lengths_of
from lmkiln.corpus.cleaning import Cleaned, RowCleaner, resolve_cleaning
from lmkiln.corpus.examples import pack_ids
from lmkiln.corpus.preprocessing import is_uncompressed
from lmkiln.corpus.readers.reading import ReadReport, Rows, describe_reading, read_shard
from lmkiln.corpus.shards import Shard
from lmkiln.corpus.splitting import cut_before_whitespace
from lmkiln.corpus.tally import describe_drops
from lmkiln.errors import KilnError
from lmkiln.exports.destination import scratch_in
from lmkiln.exports.packing import ROW_TOKENS, Packing, TokenFile, packed_rows
from lmkiln.exports.record_format import write_records
from lmkiln.progress import progress
from lmkiln.recipe.reading import Origin, Reading
from lmkiln.recipe.schema import Data
from lmkiln.sources.repos import resolve_repo
from lmkiln.sources.resolving import resolve_source
from lmkiln.sources.source import SourceFile
from lmkiln.store.artifact import Counts
from lmkiln.tokenizer.encoder import Encoder, load_encoder
from lmkiln.tokenizer.stages import imported_tokenizer

SEPARATOR = "<|endoftext|>"


def export_tfrecords(
    data: Data,
    tokenizer: str,
    stem: Path,
    packing: Packing,
    split_at_end_token: bool = True,
    show_dropped: Callable[[str], None] | None = None,
) -> Counts:
    """Write STEM_ROWS.tfrecords. One generator shuffles the files, then in each pass the documents and the rows."""
    source = resolve_source(data.part(Origin))
    encoder = load_encoder(imported_tokenizer(resolve_repo(tokenizer), []).path)
    rng, files, report = random.Random(packing.seed), list(source.files), ReadReport()
    if not packing.preserve_order:
        rng.shuffle(files)
    counts: Counts = {"documents_in": 0, "dropped": {}}
    with scratch_in(stem.parent) as scratch, (scratch / "tokens").open("w+b") as file:
        tokens = _write_tokens(_documents(files, data, split_at_end_token, report, counts), encoder, file)
        counts |= {"documents": len(tokens.borders) - 1, "tokens": int(tokens.borders[-1])}
        counts["notes"] = [*source.notes, *describe_reading(report.counts())]
        _refuse_too_little(counts, packing)

        def on_dropped(row: np.ndarray) -> None:
            if show_dropped:
                show_dropped(encoder.decode(row))

        rows = packed_rows(tokens, packing, rng, counts, on_dropped)
        _write_rows(rows, counts["tokens"] * packing.epochs // ROW_TOKENS, encoder, scratch / "records")
        if not counts["rows"]:
            raise KilnError(f"No row has {packing.min_unique_tokens:,} distinct tokens. Lower --min-unique-tokens.")
        path = (scratch / "records").replace(stem.with_name(f"{stem.name}_{counts['rows']}.tfrecords"))
    return {"path": str(path), **counts}


def describe_records(result: Counts) -> list[str]:
    return [
        *_describe_input(result),
        *([f"Dropped {result['rows_dropped']:,} rows with too few distinct tokens."] if result["rows_dropped"] else []),
        f"Dropped {result['leftover_tokens']:,} leftover tokens, which did not fill a row.",
        f"Wrote {result['rows']:,} rows of {ROW_TOKENS:,} tokens to {result['path']}",
    ]


def _describe_input(counts: Counts) -> list[str]:
    total = f"Documents: {counts['documents_in']:,} in, {counts['documents']:,} out, with {counts['tokens']:,} tokens."
    return [*counts["notes"], total, *describe_drops(counts)]


def _documents(
    files: Sequence[SourceFile], data: Data, split: bool, report: ReadReport, counts: Counts
) -> Iterator[Cleaned]:
    reading, cleaner = data.part(Reading), RowCleaner(resolve_cleaning(data))
    if split and not reading.separator and not reading.document:
        reading = reading.model_copy(update={"separator": SEPARATOR})
    shard = Shard(tuple(files), sum(file.size for file in files))
    with progress("Tokenizing", shard.size / 1e6 if is_uncompressed(shard) else 0, "MB") as work:
        for rows in read_shard(shard, reading, [], [], report):
            if rows.chats is not None:
                raise KilnError(f"{rows.place(0)} is a chat, and these records hold no loss mask. Use export dataset.")
            if len((left := cleaner.clean(_split_cells(rows) if split else rows, counts)).text):
                yield left
            work.advance(rows.text.nbytes / 1e6)


def _split_cells(rows: Rows) -> Rows:
    """The reader splits text files, but leaves a table's cells whole."""
    if not pc.any(pc.match_substring_regex(rows.text, rf"\Q{SEPARATOR}\E")).as_py():
        return rows
    pieces = pc.split_pattern(rows.text.fill_null(""), SEPARATOR)
    owners = as_numpy(pieces.value_parent_indices())
    return replace(rows, text=pieces.flatten(), place=lambda index: rows.place(int(owners[index])))


def _write_tokens(documents: Iterator[Cleaned], encoder: Encoder, file: BinaryIO) -> TokenFile:
    borders, written = [np.zeros(1, np.int64)], 0
    for left in cut_before_whitespace(documents):
        opens = left.opens & (encoder.start_id not in (None, encoder.end_id))
        packed = pack_ids(encoder, *encoder.encode(left.text), opens, left.closes)
        file.write(bytes_of(packed).data)
        ends = written + np.cumsum(lengths_of(packed)) // encoder.dtype.itemsize
        borders.append(ends[left.closes])
        written = ends[-1]
    file.flush()
    return TokenFile(file, encoder.dtype, np.concatenate(borders))


def _refuse_too_little(counts: Counts, packing: Packing) -> None:
    if counts["tokens"] * (packing.epochs if packing.preserve_order else 1) < ROW_TOKENS:
        problem = f"The input does not fill one row of {ROW_TOKENS:,} tokens, so nothing was written. Add more text."
        raise KilnError("\n".join([problem, *_describe_input(counts)]))


def _write_rows(batches: Iterator[np.ndarray], total: int, encoder: Encoder, path: Path) -> None:
    with path.open("wb") as file, progress("Writing", total, "rows") as work:
        for rows in batches:
            write_records(file, rows, encoder.vocab_size)
            work.advance(len(rows))
