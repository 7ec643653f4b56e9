"""How fast one core reads each format, and in how much memory, beside `datasets` streaming the same file."""

import csv
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import cycle
from pathlib import Path

from harness import alternate, argument_parser, print_setting, print_table

ROW_BYTES = 1000
# The file's name, and the builder of `datasets` that reads it.
FORMATS = {
    "a.txt": "text",
    "a.jsonl": "json",
    "a.jsonl.zst": "json",
    "a.csv": "csv",
    "a.parquet": "parquet",
    "a.arrow": "arrow",
}


def write_files(books: Path, folder: Path, size: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    text = " ".join(" ".join(path.read_text().split()) for path in sorted(books.rglob("*.md")))
    passages = cycle(text[start : start + ROW_BYTES] for start in range(0, len(text), ROW_BYTES))
    rows = [next(passages) for _ in range(size // ROW_BYTES)]
    with (folder / "a.txt").open("w") as file:
        file.writelines(f"{row}\n" for row in rows)
    with (folder / "a.jsonl").open("w") as file:
        file.writelines(json.dumps({"id": number, "text": row}) + "\n" for number, row in enumerate(rows))
    with pa.output_stream(folder / "a.jsonl.zst") as packed, (folder / "a.jsonl").open("rb") as file:
        packed.upload(file)
    with (folder / "a.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("id", "text"), *enumerate(rows)])
    table = pa.table({"id": range(len(rows)), "text": pa.array(rows, pa.large_string())})
    pq.write_table(table, folder / "a.parquet", row_group_size=20_000)
    with pa.ipc.new_stream(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table, 1000)


def ours(path: str):
    from lmkiln.data.readers.reading import ReadReport, read_shard
    from lmkiln.data.shards import plan_shards
    from lmkiln.recipe.data import Origin, Reading
    from lmkiln.sources.resolving import resolve_source

    reading = Reading(document="line")
    shards = plan_shards(resolve_source(Origin(source=path)), reading)
    return (rows.text for shard in shards for rows in read_shard(shard, reading, [], [], ReadReport()))


def theirs(path: str):
    import datasets

    stream = datasets.load_dataset(FORMATS[Path(path).name], data_files=path, split="train", streaming=True)
    return (table["text"] for table in stream.with_format("arrow").iter(8000))


def measure(reader: str, path: str) -> None:
    """In a process of its own. Imports, checksums and finding the files are not timed."""
    import pyarrow as pa
    import pyarrow.compute as pc

    pa.set_cpu_count(1)
    batches, started = {"ours": ours, "theirs": theirs}[reader](path), time.perf_counter()
    size = sum(pc.sum(pc.binary_length(texts)).as_py() for texts in batches)
    seconds = time.perf_counter() - started
    peak_kb = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    print(json.dumps({"bytes": size, "seconds": seconds, "peak_mb": peak_kb / 1000}))


def run(reader: str, path: Path, results: dict) -> float:
    environment = ["env", f"LMKILN_HOME={path.parent}/home", f"HF_HOME={path.parent}/hf", "HF_HUB_OFFLINE=1"]
    command = [*environment, sys.executable, __file__, "measure", reader, str(path)]
    results[reader] = result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return result["bytes"] / result["seconds"] / 1e6


def compare(small: Path, large: Path, rounds: int) -> list[str]:
    tenth, whole = {}, {}
    run("ours", small, tenth)
    rate = alternate({reader: partial(run, reader, large, whole) for reader in ("ours", "theirs")}, rounds)
    if whole["ours"]["bytes"] != whole["theirs"]["bytes"]:
        raise SystemExit(f"The two read different amounts of text from {large.name}: {whole}")
    speeds = [f"{rate['ours']:.0f}", f"{rate['theirs']:.0f}", f"{rate['ours'] / rate['theirs']:.1f}x"]
    return [large.name[2:], *speeds, f"{tenth['ours']['peak_mb']:.0f}", f"{whole['ours']['peak_mb']:.0f}"]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--mb", type=int, default=1000, help="the amount of text, in rows of 1,000 characters")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        write_files(options.data / "books", Path(small), options.mb * 10**5)
        write_files(options.data / "books", Path(large), options.mb * 10**6)
        rows = [compare(Path(small, name), Path(large, name), options.rounds) for name in FORMATS]
    print_setting("pyarrow", "datasets")
    print_table(["Format", "lmkiln, MB/s", "datasets, MB/s", "Ratio", "Peak MB at a tenth", "Peak MB"], rows)


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["measure"] else main()
