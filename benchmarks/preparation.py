"""Times the tokenize stage, a whole `lmkiln prepare` and the record export beside their peers, and their memory."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness import argument_parser, print_setting, print_table
from preparation_inputs import SHAPES

from lmkiln.runtime.addresses import free_port
from lmkiln.store.checksums import read_checksum

HERE = Path(__file__).resolve().parent
LMKILN = Path(sys.executable).with_name("lmkiln")
TOKENIZERS = {
    "gpt2": ["tokenizer.source=openai-community/gpt2"],
    "bpe": ["tokenizer.kind=bpe", "tokenizer.vocab_size=32768"],
    "sentencepiece": ["tokenizer.source={data}/tokenizers/mistral-v1/tokenizer.model"],
    "nanochat": ["tokenizer.source={data}/tokenizers/nanochat-32k/tokenizer.pkl"],
    "whitespace": ["tokenizer.kind=whitespace", "tokenizer.vocab_size=32768"],
}
BYTE_LEVEL = ("gpt2", "bpe")


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: float
    result: dict


@dataclass(frozen=True)
class Bench:
    """`project` keeps its home. A run without one gets an empty home, as on a first start."""

    data: Path
    scratch: Path
    project: Path

    def run(self, *command: object, home: Path | None = None) -> Run:
        environment = os.environ | {"LMKILN_HOME": str(home or self.fresh("home"))}
        folder = self.project if home else self.scratch
        started = time.perf_counter()
        with (self.scratch / "log").open("w") as log:
            words = list(map(str, command))
            process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=log, env=environment, cwd=folder)
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit((self.scratch / "log").read_text())
        return Run(time.perf_counter() - started, usage.ru_maxrss / 1000, json.loads(output or "{}"))

    @contextmanager
    def services(self) -> Iterator[None]:
        """Only around lmkiln's own runs, so that they take nothing from a peer."""
        ports = ["--prefect-port", free_port(), "--mlflow-port", free_port()]
        try:
            self.run(LMKILN, "up", *ports, "--json", home=self.project / "home")
            yield
        finally:
            self.run(LMKILN, "down", "--json", home=self.project / "home")

    def fresh(self, name: str) -> Path:
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        (self.scratch / name).mkdir()
        return self.scratch / name

    def corpus(self, shape: str, megabytes: int) -> Path:
        folder = self.data / "books" if shape == "books" else self.scratch / f"{shape}-{megabytes}"
        if not folder.exists():
            self.run(sys.executable, HERE / "preparation_inputs.py", self.data / "books", shape, megabytes, folder)
        return folder

    def prepare(self, corpus: Path, tokenizer: str, first_start: bool = False, cached: bool = False) -> Run:
        home = self.project / "home"
        if not first_start and not cached:
            shutil.rmtree(home / "store", ignore_errors=True)
            (home / "checksums.sqlite").unlink(missing_ok=True)
        settings = [f"data.source={corpus}", *(word.format(data=self.data) for word in TOKENIZERS[tokenizer])]
        recipe = self.project / "recipe.yaml"
        return self.run(LMKILN, "prepare", recipe, *settings, "--json", home=None if first_start else home)

    def tokenizer_folder(self, corpus: Path, tokenizer: str) -> Path:
        return Path(self.prepare(corpus, tokenizer, cached=True).result["tokenizer_dir"])

    def contender(self, name: str, corpus: Path, tokenizer: Path) -> Run:
        return self.run(sys.executable, HERE / "preparation_contenders.py", name, corpus, tokenizer, self.fresh("out"))

    def export(self, corpus: Path, tokenizer: Path) -> Run:
        options = ["--tokenizer", tokenizer, "--output-dir", self.fresh("out"), "--json"]
        return self.run(LMKILN, "export", "tfrecords", corpus, "records", *options)


def tokens_row(bench: Bench, corpus: Path, tokenizer: str) -> dict[str, float]:
    """One run of the peer gives both its `map` and its whole process."""
    folder = bench.tokenizer_folder(corpus, tokenizer)
    stage, peer = (bench.contender(name, corpus, folder) for name in ("lmkiln_stage", "datasets_pipeline"))
    seconds = stage.result["seconds"]
    row = {"Tokenize MB/s": _megabytes(corpus) / seconds, "x datasets.map": peer.result["seconds"] / seconds}
    if tokenizer not in BYTE_LEVEL:
        return row
    tiktoken = bench.contender("tiktoken_stage", corpus, folder).result
    _require(tiktoken["digest"] == stage.result["digest"], "tiktoken gave other ids.")
    return row | {"x tiktoken": tiktoken["seconds"] / seconds} | _whole_process(bench, corpus, tokenizer, peer)


def _whole_process(bench: Bench, corpus: Path, tokenizer: str, peer: Run) -> dict[str, float]:
    first, alone = bench.prepare(corpus, tokenizer, first_start=True), bench.prepare(corpus, tokenizer)
    with bench.services():
        cold, cached = bench.prepare(corpus, tokenizer), bench.prepare(corpus, tokenizer, cached=True)
    return {
        "datasets s": peer.seconds,
        "prepare s": cold.seconds,
        "x datasets": peer.seconds / cold.seconds,
        "no services s": alone.seconds,
        "x datasets, no services": peer.seconds / alone.seconds,
        "first start s": first.seconds,
        "x datasets, first start": peer.seconds / first.seconds,
        "cached s": cached.seconds,
    }


def records_row(bench: Bench, corpus: Path, tokenizer: str) -> dict[str, float]:
    folder = bench.tokenizer_folder(corpus, tokenizer)
    ours = bench.export(corpus, folder)
    expected = read_checksum(Path(ours.result["path"]))
    peer = bench.contender("plain_records", corpus, folder)
    _require(read_checksum(Path(peer.result["path"])) == expected, "The plain script wrote other records.")
    return {
        "Script s": peer.seconds,
        "Export s": ours.seconds,
        "x script": peer.seconds / ours.seconds,
        "Script peak MB": peer.peak_mb,
        "Export peak MB": ours.peak_mb,
    }


def memory_row(bench: Bench, corpora: list[Path], tokenizer: str) -> dict[str, float]:
    prepares = [bench.prepare(corpus, tokenizer) for corpus in corpora]
    exports = [bench.export(corpus, Path(prepares[-1].result["tokenizer_dir"])) for corpus in corpora]
    row = {}
    for name, (small, large) in (("prepare", prepares), ("export", exports)):
        row |= {f"{name} MB, a tenth": small.peak_mb, f"{name} MB": large.peak_mb}
        row[f"{name} growth %"] = 100 * (large.peak_mb / small.peak_mb - 1)
    return row


def _measurement(bench: Bench, table: str, shape: str, megabytes: int) -> Callable[[str], dict[str, float]]:
    corpus = bench.corpus(shape, megabytes)
    if table == "memory":
        return partial(memory_row, bench, [bench.corpus(shape, megabytes // 10), corpus])
    return partial(tokens_row if table == "tokens" else records_row, bench, corpus)


def _applies(table: str, shape: str, tokenizer: str) -> bool:
    """The other tokenizers run on the peer's own engine, where the books tell all."""
    if tokenizer not in BYTE_LEVEL:
        return (table, shape) == ("tokens", "books")
    return (table, shape) != ("memory", "books")


def _megabytes(corpus: Path) -> float:
    return sum(path.stat().st_size for path in corpus.rglob("*") if path.is_file()) / 1e6


def _require(condition: bool, message: str) -> None:
    if not condition:
        sys.exit(message)


def _print_rows(rows: dict[tuple[str, str], list[dict[str, float]]]) -> None:
    columns = list(max((rounds[0] for rounds in rows.values()), key=len, default=[]))

    def cell(rounds: list[dict[str, float]], column: str) -> str:
        return f"{median(each[column] for each in rounds):,.1f}" if column in rounds[0] else ""

    body = ([*names, *(cell(rounds, column) for column in columns)] for names, rounds in rows.items())
    print_table(["Corpus", "Tokenizer", *columns], body)


def main() -> None:
    parser = argument_parser(__doc__)
    choices = {"tables": ["tokens", "records", "memory"], "corpora": ["books", *SHAPES], "tokenizers": [*TOKENIZERS]}
    for name, values in choices.items():
        parser.add_argument(f"--{name}", nargs="+", choices=values, default=values)
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of the corpora made from the books")
    parser.add_argument("--scratch", type=Path, help="a folder in which those corpora are kept for the next run")
    options = parser.parse_args()
    print_setting("datasets", "tokenizers", "tiktoken", "gigatoken")
    with TemporaryDirectory() as folder:
        bench = Bench(options.data.resolve(), (options.scratch or Path(folder)).resolve(), Path(folder) / "project")
        bench.project.mkdir()
        shutil.copy(HERE.parent / "prefect.yaml", bench.project)
        (bench.project / "recipe.yaml").write_text("name: benchmark\n")
        for table in options.tables:
            rows = {}
            for shape, tokenizer in product(options.corpora, options.tokenizers):
                if _applies(table, shape, tokenizer):
                    measure = _measurement(bench, table, shape, options.megabytes)
                    rows[shape, tokenizer] = [measure(tokenizer) for _ in range(options.rounds)]
            _print_rows(rows)


if __name__ == "__main__":
    main()
