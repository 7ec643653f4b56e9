"""data.filters beside datatrove, on one core each: the speed, and for how many documents both give the very same text.

DATATROVE_PYTHON is the interpreter of an environment that has datatrove. docs/performance.md lists its packages.
"""

import json
import os
import random
import re
import statistics
import subprocess
import time
import zipfile
from pathlib import Path

import pyarrow as pa
from harness import argument_parser, print_setting, print_table

from lmkiln.data.arrays import lengths_of, slices_of
from lmkiln.data.cleaning import Cleaning, RowCleaner
from lmkiln.data.readers.interface import BATCH_BYTES, Rows

CASES = (["gopher"], ["c4"], ["language:en"], ["pii"], ["language:en", "gopher", "c4", "pii"])


def pages_of(text, draw):
    """Cut at line ends, to the lengths of web pages: 2 kB in the median, with a long tail."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + int(draw.lognormvariate(7.6, 0.9))) + 1 or len(text)
        if page := text[start:end].strip():
            yield page
        start = end


def english_kinds(data, draw):
    def read(name):
        return (data / name).read_text("utf-8")

    with zipfile.ZipFile(data / "english/state_union.zip") as archive:
        speeches = "\n".join(archive.read(name).decode("cp1252", "replace") for name in archive.namelist())
    answers = [row["chosen"]["value"] for row in json.loads(read("chats/dpo_en_demo.json"))]
    comments = "\n".join(line.split("\t")[0] for line in read("multilingual/goemotions/train.tsv").splitlines())
    books = "\n".join(path.read_text("utf-8") for path in draw.sample(sorted(data.glob("books/*/*.md")), 30))
    others = ["multilingual/ntrex/newstest2019-src.eng.txt", "wikitext-2/valid.txt", "tfrecords/validation.txt"]
    return [answers, *(list(pages_of(text, draw)) for text in (speeches, comments, books, *map(read, others)))]


def sampled(kinds, count, draw):
    pages = [page for kind in kinds for page in draw.sample(kind, min(len(kind), count // 5))]
    return draw.sample(pages, min(count, len(pages)))


def with_details(page, draw):
    """The real inputs have next to none, so one page in ten gets a made-up e-mail address and IP address."""
    name, address = f"{draw.choice(['ann.lee', 'j_kim', 'info'])}@mail.example", f"8.8.{draw.randrange(256)}.4"
    return re.sub(" ", f" ({name} at {address}) ", page, count=1) if draw.random() < 0.1 else page


def ours(names, texts):
    cleaner, column = RowCleaner(Cleaning(filters=tuple(names))), pa.array(texts, pa.large_string())
    cleaner.clean(Rows(pa.array(["日本 " * 60], column.type), str), {})  # loads the model, as the peer has by now
    results, started = [None] * len(texts), time.process_time()
    cleaned = [
        (some, cleaner.clean(Rows(column[some], str), {})) for some in slices_of(lengths_of(column), BATCH_BYTES)
    ]
    seconds = time.process_time() - started
    for some, left in cleaned:
        for index, text in zip(left.indices, left.text.to_pylist(), strict=True):
            results[some.start + index] = text
    return {"seconds": seconds, "texts": results}


def theirs(names, texts):
    command = [os.environ["DATATROVE_PYTHON"], Path(__file__).with_name("filters_datatrove.py")]
    request = json.dumps({"filters": names, "texts": texts})
    return json.loads(subprocess.run(command, input=request, stdout=subprocess.PIPE, text=True, check=True).stdout)


def corpora(data, count, seed):
    """English alone for Gopher's and C4's rules, since datatrove's are set up for one language."""
    draw = random.Random(seed)
    english = [with_details(page, draw) for page in sampled(english_kinds(data, draw), count, draw)]
    news = sorted(data.glob("multilingual/ntrex/*ref.*.txt"))
    foreign = sampled([list(pages_of(path.read_text("utf-8"), draw)) for path in news], count // 5, draw)
    return english, draw.sample(english + foreign, len(english + foreign))


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--documents", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    options, rows = parser.parse_args(), []
    english, mixed = corpora(options.data, options.documents, options.seed)
    for names in CASES:
        texts = mixed if "language:en" in names else english
        mine, peers = zip(*((ours(names, texts), theirs(names, texts)) for _ in range(options.rounds)), strict=True)
        megabytes = sum(len(text.encode()) for text in texts) / 1e6
        speed, peer_speed = (megabytes / statistics.median(run["seconds"] for run in runs) for runs in (mine, peers))
        pairs = list(zip(mine[0]["texts"], peers[0]["texts"], texts, strict=True))
        same, changed = sum(a == b for a, b, _ in pairs), sum(b != text for _, b, text in pairs)
        shares = (f"{count / len(texts):.1%}" for count in (changed, same))
        rows.append(
            [
                ", ".join(names),
                f"{len(texts):,}",
                f"{speed:.1f}",
                f"{peer_speed:.2f}",
                f"{speed / peer_speed:.1f}x",
                *shares,
            ]
        )
    print_setting("pyarrow", "numpy")
    peer = f"datatrove {peers[0]['version']}, MB/s"
    print_table(["Filters", "Documents", "lmkiln, MB/s", peer, "Ratio", "It drops or changes", "Same result"], rows)


if __name__ == "__main__":
    main()
