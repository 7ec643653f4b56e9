"""Trains a 32k byte-level BPE with lmkiln, tokenizers and rustbpe, and measures lmkiln's memory on a 1 GB corpus."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa
import rustbpe
from harness import alternate, argument_parser, print_setting, print_table, seconds_of
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from lmkiln.tokenizer.importers.tiktoken_files import PATTERNS
from lmkiln.tokenizer.training import train

VOCAB_SIZE = 32768
CountTokens = Callable[[list[str]], int]
TRAIN_ON_CORPUS = """
import sys
from lmkiln.recipe.loading import load_recipe
from lmkiln.pipeline.preparation import download, preprocess, train_tokenizer
spec = load_recipe([], {"name": "large", "data.source": sys.argv[1], "tokenizer.vocab_size": int(sys.argv[2])})
inputs = download.run(spec)
documents = preprocess.run(inputs, spec)
if sys.argv[3] == "train":
    train_tokenizer.run({"": documents}, inputs, spec)
    print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def with_lmkiln(texts: list[str], out: Path) -> CountTokens:
    batches = (pa.array(texts[start : start + 24], pa.large_string()) for start in range(0, len(texts), 24))
    train("bpe", batches, VOCAB_SIZE, [])[0].write(out)
    return lambda held_out: count_tokens(Tokenizer.from_file(str(out / "tokenizer.json")), held_out)


def with_tokenizers(texts: list[str], out: Path) -> CountTokens:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(in_passages(texts), trainer)
    tokenizer.save(str(out / "peer.json"))
    return partial(count_tokens, tokenizer)


def with_rustbpe(texts: list[str], out: Path) -> CountTokens:
    """It leaves ranks in memory, and no tokenizer.json."""
    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(iter(texts), VOCAB_SIZE - 1, pattern=PATTERNS["gpt2"])
    return lambda held_out: sum(map(len, trainer.batch_encode(held_out)))


def in_passages(texts: list[str]) -> list[str]:
    """tokenizers is faster on short texts than on whole books. A cut before a space changes no word."""
    passages = []
    for text in texts:
        start = 0
        while (stop := text.find(" the ", start + 2000)) > 0:
            passages.append(text[start:stop])
            start = stop
        passages.append(text[start:])
    return passages


def count_tokens(tokenizer: Tokenizer, texts: list[str]) -> int:
    return sum(map(len, tokenizer.encode_batch_fast(texts)))


def compare(title: str, texts: list[str], held_out: list[str], rounds: int, out: Path) -> list[list[str]]:
    contenders = {"lmkiln": with_lmkiln, "tokenizers": with_tokenizers, "rustbpe": with_rustbpe}
    counters: dict[str, CountTokens] = {}

    def timed(name: str) -> float:
        return seconds_of(lambda: counters.update({name: contenders[name](texts, out)}))

    seconds = alternate({name: partial(timed, name) for name in contenders}, rounds)
    ratios = {name: size_of(held_out) / count(held_out) for name, count in counters.items()}
    corpus = f"{title}, {size_of(texts) / 10**6:.1f} MB"
    return [
        [corpus, name, f"{seconds[name]:.2f}", f"{seconds['tokenizers'] / seconds[name]:.1f}x", f"{ratios[name]:.4f}"]
        for name in contenders
    ]


def size_of(texts: list[str]) -> int:
    return sum(len(text.encode()) for text in texts)


def peak_megabytes(texts: list[str], size: int, folder: Path) -> float:
    """Of a process that finds the corpus preprocessed, and runs the train-tokenizer stage."""
    corpus = folder / f"corpus-{size}"
    corpus.mkdir()
    text = "\n".join(texts)
    for copy in range(-(-size // len(text))):
        # The sample goes by content, so the copies must differ.
        (corpus / f"{copy}.txt").write_text(text.replace("\n\n", f" {copy}\n\n"))
    command = [sys.executable, "-c", TRAIN_ON_CORPUS, str(corpus), str(VOCAB_SIZE)]
    environment = os.environ | {"LMKILN_HOME": str(folder / "home")}
    subprocess.run([*command, "preprocess"], env=environment, check=True)
    return int(subprocess.check_output([*command, "train"], env=environment)) * 1024 / 10**6


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    books = [path.read_text("utf-8") for path in sorted((options.data / "books").rglob("*.md"))]
    held_out = [(options.data / "wikitext-2" / "valid.txt").read_text("utf-8")]
    ninths = [book[: len(book) // 9] for book in books]
    print_setting("lmkiln", "tokenizers", "rustbpe")
    # pyarrow imports pandas on first use, which a run has paid for long before it trains a tokenizer.
    pa.array([""])
    with tempfile.TemporaryDirectory() as name:
        rows = compare("The books", books, held_out, options.rounds, Path(name))
        rows += compare("A ninth of each", ninths, held_out, options.rounds, Path(name))
        print_table(["Corpus", "Trainer", "Seconds", "Speed", "Bytes per token on WikiText"], rows)
        peaks = [[f"{size / 10**6:,.0f}", f"{peak_megabytes(books, size, Path(name)):,.0f}"] for size in (10**8, 10**9)]
        print_table(["Corpus, at least MB", "Peak memory of train-tokenizer, MB"], peaks)


if __name__ == "__main__":
    main()
