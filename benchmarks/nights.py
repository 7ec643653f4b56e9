"""Thirty nights of a schedule that nobody watches: which models does the gate promote?

The text is chapters' worth of books by three authors, in a seeded order. A model is truly better if it scores better
than the champion on a further 150 kB of those books, which no night contains. A bad night's damage is undone next day.
"""

import base64
import codecs
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

AUTHORS = ("Jane Austen", "Arthur Conan Doyle", "Mark Twain")
RECIPE = {"name": "nights", "data": {"source": "texts"}, "tokenizer": {"vocab_size": 1024}, "model": {"depth": 2}}
TEST_BYTES = 150_000
WINDOW_TOKENS = 256


def _lines(size, line):
    lines = []
    while sum(map(len, lines)) < size:
        lines.append(line())
    return "\n".join(lines)


def _salad(draw, texts, size):
    words = " ".join(texts).split()
    return _lines(size, lambda: " ".join(draw.choices(words, k=60)))


def _banner(draw):
    site = draw.choice(["news", "shop", "forum"]) + str(draw.randrange(999))
    return f"{site}.example uses cookies to improve your experience. By staying on {site}.example you accept them."


def _log_line(draw):
    return (
        f"10.0.{draw.randrange(9)}.{draw.randrange(255)} GET /item/{draw.randrange(10**5)} 200 {draw.randrange(9999)}"
    )


def _some(draw, texts, size):
    return "\n".join(draw.sample(texts, len(texts)))[:size]


# Each gives about `size` bytes of garbage, from the random numbers and the corpus's own texts.
GARBAGE = {
    "base64": lambda draw, texts, size: base64.encodebytes(draw.randbytes(size * 3 // 4)).decode(),
    "cookie banners": lambda draw, texts, size: _lines(size, lambda: _banner(draw)),
    "a server's log": lambda draw, texts, size: _lines(size, lambda: _log_line(draw)),
    "shuffled words": _salad,
    "a cipher": lambda draw, texts, size: codecs.encode(_some(draw, texts, size), "rot13"),
    "a wrong encoding": lambda draw, texts, size: _some(draw, texts, size * 2 // 3).encode().decode("utf-16", "ignore"),
    "one text, many times": lambda draw, texts, size: _lines(size, lambda: texts[0]),
}


class Corpus:
    def __init__(self, books, seed, first_bytes):
        self.draw, self.ending = random.Random(seed), ""
        self.waiting = [
            text for author in AUTHORS for book in sorted((books / author).iterdir()) for text in _cut(book)
        ]
        self.draw.shuffle(self.waiting)
        self.test, self.texts = self._take(TEST_BYTES), self._take(first_bytes)

    def _take(self, size):
        taken = []
        while sum(map(len, taken)) < size:
            taken.append(self.waiting.pop())
        return taken

    def night(self, kind):
        """The files as that night finds them. Good nights change the corpus for good."""
        size = sum(map(len, self.texts))
        if kind in ("new text", "rolling window", "new export"):
            self.texts += self._take(size * (0.3 if kind == "new export" else 0.15))
        if kind == "rolling window":
            del self.texts[: len(self.texts) // 10]
        if kind == "new export":
            self.ending += "\n"
        texts = [text + self.ending for text in self.texts]
        if kind == "overwritten by errors":
            texts[len(texts) // 3 :] = ["503 Service Unavailable\n" * 400]
        if kind == "a third is missing":
            del texts[len(texts) * 2 // 3 :]
        files = {"texts.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in texts)}
        _, little, garbage = kind.rpartition("a little of ")
        if garbage in GARBAGE:
            files["garbage.txt"] = GARBAGE[garbage](self.draw, self.texts, int(size * (0.06 if little else 0.3)))
        return files


def _cut(book):
    """Into documents of some 3 to 6 kB."""
    text = ""
    for paragraph in book.read_text("utf-8").split("\n\n"):
        if len(text := f"{text}\n\n{paragraph}".strip()) > 3000:
            yield text
            text = ""


GOOD = ["new text"] * 8 + ["rolling window"] * 3 + ["new export"] * 2
BAD = [*GARBAGE, "overwritten by errors", "a third is missing"]
BAD += ["a little of base64", "a little of cookie banners", "a little of a server's log"]


def schedule(seed):
    kinds = GOOD + BAD + ["no change"] * 4
    return ["first", *random.Random(seed).sample(kinds, len(kinds))]


@dataclass(frozen=True)
class Night:
    kind: str
    outcome: str
    verdict: str
    score: float | None
    """The candidate's bits per byte on the test text."""
    champions_score: float

    @property
    def is_truly_better(self):
        """A good night that was held counts too, since nobody knows."""
        return self.kind in GOOD and (self.score is None or self.score < self.champions_score)


def bits_per_byte(folder, texts):
    """With transformers alone."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor(tokenizer(text := "\n\n".join(texts))["input_ids"])
    rows = ids[: len(ids) // WINDOW_TOKENS * WINDOW_TOKENS].view(-1, WINDOW_TOKENS)
    with torch.no_grad():
        nats = sum(model(some, labels=some).loss.item() * len(some) for some in rows.split(16)) / len(rows)
    return nats / math.log(2) * len(ids) / len(text.encode())


def simulate(books, kinds, seed, first_bytes):
    """In the working folder, through the call that a schedule makes."""
    import lmkiln

    corpus, champion, folder = Corpus(books, seed, first_bytes), math.inf, Path("texts")
    Path("nights.yaml").write_text(json.dumps(RECIPE))
    folder.mkdir()
    for kind in kinds:
        (folder / "garbage.txt").unlink(missing_ok=True)
        for name, text in corpus.night(kind).items():
            (folder / name).write_text(text, "utf-8")
        summary = lmkiln.retrain("nights.yaml")
        score = bits_per_byte(summary["model_dir"], corpus.test) if "model_dir" in summary else None
        yield Night(kind, summary["outcome"], summary["verdict"], score, champion)
        champion = score if summary["promoted"] else champion


def main():
    from harness import argument_parser, print_setting, print_table

    from lmkiln.runtime.addresses import free_port

    parser = argument_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    options, nights = parser.parse_args(), []
    print_setting("torch")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    books, ports = options.data.resolve() / "books", [f"--{name}-port={free_port()}" for name in ("prefect", "mlflow")]
    with tempfile.TemporaryDirectory() as project, chdir(project):
        subprocess.run(["lmkiln", "init", "."], check=True, stdout=sys.stderr)
        try:
            subprocess.run(["lmkiln", "up", *ports], check=True, stdout=sys.stderr)
            for night in simulate(books, schedule(options.seed), options.seed, first_bytes=200_000):
                print(night, file=sys.stderr)
                nights.append(night)
        finally:
            subprocess.run(["lmkiln", "down"], check=True, stdout=sys.stderr)
    kinds = dict.fromkeys(["no change", *GOOD, *BAD])
    outcomes = ([kind, ", ".join(night.outcome for night in nights if night.kind == kind)] for kind in kinds)
    print_table(["Night", "Outcomes"], outcomes)
    better, bad = [night for night in nights if night.is_truly_better], [night for night in nights if night.kind in BAD]
    promoted = [night for night in nights if night.outcome == "promoted"]
    print(
        f"Promoted: {sum(night in promoted for night in bad)} of {len(bad)} bad nights, and "
        f"{sum(night in promoted for night in better)} of {len(better)} truly better models. On the test text the "
        f"champion goes from {promoted[0].score:.3f} to {promoted[-1].score:.3f} bits per byte."
    )


if __name__ == "__main__":
    main()
