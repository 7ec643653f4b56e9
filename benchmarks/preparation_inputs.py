"""Makes the preparation benchmark's corpora from the books, in the shapes that people's data has."""

import json
import random
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

SHAPES = ("files", "one-file", "rows")
FILES = 8
ROW_BYTES = 1000


def make_corpus(books: Path, shape: str, megabytes: int, folder: Path) -> None:
    """Each pass over the books has its own order, so that no shard equals another and is found in the cache."""
    folder.mkdir(parents=True)
    text = "".join(path.read_text(encoding="utf-8") for path in sorted(books.rglob("*.md")))
    if shape == "rows":
        rows = [text[start : start + ROW_BYTES] for start in range(0, len(text), ROW_BYTES)]
        with (folder / "rows.jsonl").open("w", encoding="utf-8") as file:
            for row in islice(_shuffled_forever(rows), megabytes * 10**6 // ROW_BYTES):
                print(json.dumps({"text": row}, ensure_ascii=False), file=file)
        return
    paragraphs = _shuffled_forever([f"{paragraph}\n\n".encode() for paragraph in text.split("\n\n")])
    count = FILES if shape == "files" else 1
    for number in range(count):
        with (folder / f"part-{number}.txt").open("wb") as file:
            while file.tell() < megabytes * 10**6 // count:
                file.writelines(islice(paragraphs, 100))


def _shuffled_forever(items: list) -> Iterator:
    rng = random.Random(0)
    while True:
        rng.shuffle(items)
        yield from items


if __name__ == "__main__":
    make_corpus(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
