"""The preprocess stage: each shard is read, cleaned and split on its own; then duplicates are marked over all."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import pyarrow as pa

from lmkiln.data.arrays import as_numpy, lengths_of
from lmkiln.data.cleaning import Cleaned, Cleaning, RowCleaner, refuse_mixture, resolve_cleaning
from lmkiln.data.counts import add_counts, describe_drops, sum_counts
from lmkiln.data.dedup import count_shared, drop_duplicates
from lmkiln.data.documents import HOLDOUT_FILE, PLACES_FILE, ROWS_FILE, Documents, in_split
from lmkiln.data.executor import batch_done, map_shards
from lmkiln.data.filters import refuse_emptying
from lmkiln.data.readers.reading import (
    READERS_VERSION,
    ReadReport,
    Rows,
    describe_reading,
    merge_read_counts,
    read_shard,
)
from lmkiln.data.shards import Shard, plan_shards
from lmkiln.data.split_rule import RULE_VERSION, SPLITS, SplitName, ends_passage
from lmkiln.data.splitting import AllHeldOut, ColumnNeeds, SplitRule, split_rows
from lmkiln.recipe.data import Reading
from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.schema import Data
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.source import Source
from lmkiln.store.artifact import Artifact, Composite, Counts
from lmkiln.store.stage import stage

# The readers are part of this stage, so a new version of theirs is a new version of it.
VERSION = 3 + READERS_VERSION
# Threads hand the interpreter's lock over at each file. From here on, that costs more than starting processes.
MANY_FILES = 10_000
EMPTY_SPLITS = {"documents": 0, "train_bytes": 0, "holdout_bytes": 0}


def prepare_documents(source: Source, holdout: Source | None, data: Data, prompt: Prompt | None) -> Documents:
    split = None if holdout else SplitRule(data.holdout.fraction, data.holdout.seed, data.holdout.group_by)
    return preprocess(
        source, holdout or split, data.part(Reading), resolve_cleaning(data), data.dedup, needs_of(prompt)
    )


def split_of(documents: Documents) -> SplitRule | None:
    """How their sides were chosen. None for a holdout of the user's own."""
    rule = json.loads((documents.path / HOLDOUT_FILE).read_bytes())
    return None if "source" in rule else SplitRule(rule["fraction"], rule["seed"], rule["group_by"])


@stage("preprocess", VERSION, Documents)
def preprocess(
    data: Source,
    holdout: Source | SplitRule,
    reading: Reading,
    clean: Cleaning,
    dedup: str,
    prompt: ColumnNeeds,
    *,
    out: Path,
) -> Composite:
    sources: list[tuple[Source, SplitRule | SplitName]]
    sources = [(data, holdout)] if isinstance(holdout, SplitRule) else [(data, "train"), (holdout, "holdout")]
    # Only the whole corpus tells whether labels matter. If they do, it is read again.
    for marked in (False, True):
        by_source = [read_shards(source, split, reading, clean, prompt, marked) for source, split in sources]
        shards = list(chain.from_iterable(by_source))
        counts = sum_counts([{"documents_in": 0, "dropped": {}}, *(shard.counts["cleaning"] for shard in shards)])
        if not counts.get("undesirable") or counts["labelled"] < counts["documents_in"]:
            break
    counts["reading"] = merge_read_counts([shard.counts["reading"] for shard in shards])
    findings = [*data.notes, *describe_reading(counts["reading"])]
    refuse_mixture(counts, findings)
    for name, own in zip(("data.source", "data.holdout.source"), by_source, strict=False):
        refuse_emptying(sum_counts(shard.counts["cleaning"] for shard in own), name)
    if dedup != "none":
        add_counts(counts, drop_duplicates(shards, dedup, prompt, out))
    elif not isinstance(holdout, SplitRule):
        counts["holdout_also_in_train"] = count_shared(shards)
    add_counts(counts, sum_counts([EMPTY_SPLITS, *(shard.counts["sides"] for shard in shards)]))
    refuse_empty_split(counts, "bytes", not isinstance(holdout, SplitRule), findings)
    # This is in the key of every shard's tokens, so it holds nothing that changes with a holdout's files.
    rule = {"version": RULE_VERSION, **asdict(holdout)} if isinstance(holdout, SplitRule) else {"source": "own"}
    (out / HOLDOUT_FILE).write_text(json.dumps(rule))
    return Composite(counts, tuple(shards))


def read_shards(
    source: Source,
    split: SplitRule | SplitName,
    reading: Reading,
    clean: Cleaning,
    needs: ColumnNeeds,
    marked: bool = False,
) -> list[Artifact]:
    calls = [
        (shard, reading, clean, split, needs, marked) for shard in plan_shards(source, reading, is_cut=ends_passage)
    ]
    return map_shards(preprocess_shard, calls, "Reading", clean.runs_python or len(source.files) > MANY_FILES)


@stage("preprocess-shard", VERSION)
def preprocess_shard(
    shard: Shard,
    reading: Reading,
    cleaning: Cleaning,
    split: SplitRule | SplitName,
    needs: ColumnNeeds,
    marked: bool,
    *,
    out: Path,
) -> Counts:
    report, cleaner = (
        ReadReport(),
        RowCleaner(cleaning, [name for name in needs.all_columns if name not in needs.scores]),
    )
    counts: Counts = {"cleaning": {}}
    group_by = split.group_by if isinstance(split, SplitRule) else None
    rows = read_shard(shard, reading, needs.all_columns, needs.scores, report, cleaning.load_map(), group_by, marked)
    cleaned = (cleaner.clean(some, counts["cleaning"]) for some in _metered(rows, shard))
    written = _write_rows(split_rows(_noting_places(cleaned, out), split, needs, marked), out / ROWS_FILE)
    return {**counts, **written, "reading": cleaner.filter.screened(report.counts())}


def refuse_empty_split(counts: Counts, unit: str, own_holdout: bool, findings: Sequence[str] = ()) -> None:
    if problem := _empty_split(counts, unit, own_holdout):
        error = AllHeldOut if counts["documents"] and not counts[f"train_{unit}"] else KilnError
        raise error("\n".join([problem, *findings, *describe_drops(counts)]))


def is_uncompressed(shard: Shard) -> bool:
    """Only then do the bytes of text tell how much of it has been read."""
    return not any(file.kind.compression or file.kind.format in ("zip", "parquet") for file in shard.files)


def _empty_split(counts: Counts, unit: str, own_holdout: bool) -> str:
    kept = f"Documents: {counts['documents_in']:,} in, {counts['documents']:,} out."
    if not counts["documents"]:
        return f"The corpus is empty. Check data.source, data.text and the filters.\n{kept}"
    if not counts[f"train_{unit}"]:
        way_out = "Check data.source." if own_holdout else "Add data, or lower data.holdout.fraction."
        return f"There is nothing to train on: all the text is held out. {way_out}\n{kept}"
    # By chance a small corpus has no holdout. It can still be looked at and exported; only training needs one.
    if own_holdout and not counts[f"holdout_{unit}"]:
        return f"Nothing is left of the holdout. Check data.holdout.source and the filters.\n{kept}"
    return ""


def needs_of(prompt: Prompt | None) -> ColumnNeeds:
    if not prompt:
        return ColumnNeeds()
    scores = {each.column for each in prompt.conditions.values() if each.cuts}
    categories = {(each.column, tuple(each.levels or ())) for each in prompt.conditions.values() if not each.cuts}
    return ColumnNeeds(True, tuple(sorted(prompt.columns)), tuple(sorted(scores)), tuple(sorted(categories)))


def _metered(batches: Iterable[Rows], shard: Shard) -> Iterator[Rows]:
    tells_progress = is_uncompressed(shard)
    for rows in batches:
        yield rows
        batch_done(rows.text.nbytes if tells_progress else 0)


def _noting_places(cleaned: Iterable[Cleaned], out: Path) -> Iterator[Cleaned]:
    """A chat template may yet refuse a chat, long after its file was read."""
    for left in cleaned:
        if left.rows.chats is not None:
            with (out / PLACES_FILE).open("a") as places:
                places.write(json.dumps([left.rows.place(index) for index in left.indices.tolist()]) + "\n")
        yield left


def _write_rows(batches: Iterator[pa.RecordBatch], path: Path) -> Counts:
    counts: Counts = {"rows": 0, "bytes": 0, "sides": {}}
    if (first := next(batches, None)) is None:
        return counts
    with pa.ipc.new_file(str(path), first.schema) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch)
            add_counts(counts, {"rows": len(batch), "bytes": lengths_of(batch["text"]).sum(), "sides": _sides(batch)})
    return counts


def _sides(batch: pa.RecordBatch) -> Counts:
    sizes = {
        f"{split_name}_bytes": lengths_of(batch["text"])[in_split(batch, split_name)].sum() for split_name in SPLITS
    }
    return {"documents": as_numpy(batch["opens"]).sum(), **sizes}
