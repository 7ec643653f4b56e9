"""A source's text as it is read, with no cleaning, split or cache."""

import logging
from collections.abc import Iterator

import pyarrow as pa

from lmkiln.corpus.readers.reading import ReadReport, describe_reading, read_shard
from lmkiln.corpus.shards import plan_shards
from lmkiln.errors import KilnError
from lmkiln.progress import progress
from lmkiln.recipe.reading import Reading
from lmkiln.sources.source import Source

log = logging.getLogger(__name__)


def source_texts(source: Source, reading: Reading, title: str) -> Iterator[pa.Array]:
    report, has_text = ReadReport(), False
    with progress(title, source.size, "bytes") as work:
        for shard in plan_shards(source, reading):
            for rows in read_shard(shard, reading, (), (), report):
                texts = rows.text.drop_null()
                has_text = has_text or any(texts.to_pylist())
                yield texts
            work.advance(shard.size)
    for line in describe_reading(report.counts()):
        log.info("%s", line)
    if not has_text:
        raise KilnError(f"There is no text in {source.files[0].name}. Name a file that has some.")
