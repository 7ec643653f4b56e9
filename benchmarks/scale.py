"""The rates from which a very large corpus is sized: of the work for each shard, and of what one process does for all.

Times are processor seconds, so they hold for one core and hardly depend on what else the machine is doing.
"""

import os
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from harness import argument_parser, print_setting, print_table
from preparation_inputs import make_corpus

from lmkiln.data import shards
from lmkiln.data.batching import shuffled
from lmkiln.data.dedup import SIGNATURE, find_duplicates, sign_shard
from lmkiln.data.documents import Part
from lmkiln.data.executor import map_shards
from lmkiln.data.preprocessing import prepare_documents
from lmkiln.data.splitting import ColumnNeeds
from lmkiln.data.tokenizing import tokenize
from lmkiln.recipe.data import Origin
from lmkiln.recipe.loading import load_recipe
from lmkiln.sources.repos import resolve_repo
from lmkiln.sources.resolving import resolve_source
from lmkiln.tokenizer.stages import imported_tokenizer


def timed(work):
    started = time.process_time()
    return work(), time.process_time() - started


def peak_megabytes(work):
    """Of what Python and NumPy allocate. Mapped files are the system's to evict, and do not count."""
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return f"{peak / 1e6:,.0f}"


def stages_of(corpus, tokenizer):
    data = load_recipe([], {"name": "scale", "data.source": corpus}).data
    source, checking = timed(lambda: resolve_source(data.part(Origin)))
    documents, reading = timed(lambda: prepare_documents(source, None, data, None))
    tokens, tokenizing = timed(lambda: tokenize(documents, tokenizer, None))
    return source, documents, tokens, (checking, reading, tokenizing)


def bytes_of(artifacts):
    return sum(path.stat().st_size for artifact in artifacts for path in artifact.path.iterdir())


def for_each_shard(books, folder, megabytes, tokenizer):
    make_corpus(books, "rows", megabytes, folder / "rows")
    source, documents, tokens, (checking, reading, tokenizing) = stages_of(folder / "rows", tokenizer)
    rows = [("Checksumming", checking, []), ("Reading and splitting", reading, documents.parts)]
    for kind in SIGNATURE:
        calls = [(Part(shard), kind, ColumnNeeds()) for shard in documents.parts]
        signed, seconds = timed(lambda calls=calls: map_shards(sign_shard, calls, "Comparing"))
        rows.append((f"Signatures for `dedup: {kind}`", seconds, signed))
    for name, seconds, written in [*rows, ("Tokenizing with GPT-2", tokenizing, tokens.parts)]:
        yield name, f"{source.size / 1e6 / seconds:,.0f}", f"{bytes_of(written) / source.size:.2f}"


def matching(folder, kind, count):
    """A fifth of the documents are copies."""
    rng, element = np.random.default_rng(0), SIGNATURE[kind].base
    signatures = rng.integers(np.iinfo(element).max, size=(count, *SIGNATURE[kind].shape), dtype=element)
    signatures[-count // 5 :] = signatures[rng.integers(count // 2, size=count // 5)]
    trains = rng.random(count) < 0.95
    peak, seconds = timed(lambda: peak_megabytes(lambda: find_duplicates(signatures, trains, folder)))
    return f"Matching for `dedup: {kind}`", f"{count:,} documents", f"{seconds:.1f}", peak


def bookkeeping(folder, count, tokenizer):
    """Shards of two lines, so that nothing but their number costs."""
    (corpus := folder / f"shards-{count}").mkdir()
    for number in range(count):
        (corpus / f"{number}.txt").write_text(f"Shard {number}\nof {count}\n")
    shards.BUCKET_BYTES = 1
    built, cached = (sum(stages_of(corpus, tokenizer)[-1]) for _ in range(2))
    yield "Building both stages", f"{count:,} shards", f"{built:.1f}", ""
    yield (
        "Finding both cached",
        f"{count:,} shards",
        f"{cached:.1f}",
        peak_megabytes(lambda: stages_of(corpus, tokenizer)),
    )


def shuffling(count, steps=1000):
    def draw():
        for step in range(steps):
            shuffled(np.arange(2048) + 2048 * step, count, 0, 0)

    return f"Drawing {steps:,} steps of 2,048", f"{count:,} examples", f"{timed(draw)[1]:.1f}", peak_megabytes(draw)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    options = parser.parse_args()
    print_setting("numpy", "pyarrow")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["LMKILN_HOME"] = str(folder / "home")
        tokenizer = imported_tokenizer(resolve_repo("openai-community/gpt2"), [])
        # The encoder starts once in each process, and not for each shard.
        stages_of(next((options.data / "books").rglob("*.md")), tokenizer)
        rates = for_each_shard(options.data / "books", folder, options.megabytes, tokenizer)
        print_table(["For each shard", "MB/s on one core", "Bytes stored for a byte of text"], rates)
        sizes = [("exact", 10**7), ("exact", 5 * 10**7), ("near", 5 * 10**5), ("near", 25 * 10**5)]
        rows = [matching(folder, *size) for size in sizes]
        rows += [row for count in (500, 2500) for row in bookkeeping(folder, count, tokenizer)]
        print_table(["In one process", "Of", "Seconds", "Peak MB"], [*rows, shuffling(10**9)])


if __name__ == "__main__":
    main()
