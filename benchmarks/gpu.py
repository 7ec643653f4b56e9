"""Training on one GPU: lmkiln's kernels in turn with transformers and peft with Liger's, TRL, and nanochat.

Models have published shapes and random weights, so nothing is downloaded. The contenders of a row take the same
examples in each step. A speed is the median over the second half of the steps, and the loss the mean over those.
"""

import json
import os
import signal
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import chats
from harness import argument_parser, print_setting, print_table
from shapes import save_random_model
from training_runs import PEER_TRAINERS, plain_scores, prepared, run_peer, step_seconds, train_with_lmkiln

from lmkiln.data.batching import TrainingSet
from lmkiln.data.tokens import TokenFiles, open_tokens
from lmkiln.evaluation.validation_set import validation_set
from lmkiln.models.architectures import matrix_parameters, width_at
from lmkiln.models.devices import Hardware, choose_device
from lmkiln.recipe.model import Shape
from lmkiln.recipe.training import Training
from lmkiln.runtime.errors import KilnError, first_line

HARDWARE = Hardware(choose_device())
NANOCHAT = [sys.executable, str(Path(__file__).with_name("peer_nanochat.py"))]
GIB = 2**30 / 1e9
# Outside what torch's allocator counts.
CUDA_CONTEXT_GB = 0.6
LORA = {"rank": 16}


class NotRun(Exception):
    """Says why a contender has no figure."""


@dataclass
class Result:
    step_seconds: list[float]
    losses: list[float]
    memory_gb: float | None = None
    bits_per_byte: float | None = None


class Contest:
    """One model and its data. In the tiny mode, every size is one that a CPU gets through."""

    def __init__(self, options, folder, recipe, context, batch_size, steps, base=None, **shape):
        self.options, self.folder, self.base = options, folder, base
        self.tokenizer, tokens = prepared(folder / "work", lambda: recipe)
        self.tokens, self.batch_size, self.steps = TokenFiles.of(tokens), batch_size, steps
        if options.tiny:
            self.batch_size, self.steps = 4, 4
        self.shape = Shape(context_length=context, **shape)
        self.data = TrainingSet(open_tokens(self.tokens, "train"), context)
        self.rates = {"lr": 1e-4, "warmup": 0, "schedule": "linear"} if base else {}

    @property
    def step_tokens(self):
        later = range(self.steps // 2, self.steps)
        return statistics.mean(int(self.data.step(step, self.batch_size, 0).lengths.sum()) for step in later)

    def lmkiln(self, quantize=None, scored=False, **settings):
        if quantize:
            require("bitsandbytes")
        sizes = {"steps": self.steps, "batch_size": self.batch_size, "evaluate_every": self.steps, "processes": 1}
        with tempfile.TemporaryDirectory(dir=self.folder) as out:
            shape, train = (
                self.shape.model_copy(update={"quantize": quantize}),
                Training(**sizes | self.rates | settings),
            )
            counts = train_with_lmkiln(self.tokenizer, self.tokens, self.base, shape, train, Path(out))
            text = validation_set(open_tokens(self.tokens, "holdout"), self.shape.context_length)
            bits = plain_scores(Path(out), text)["holdout_bits_per_byte"] if scored else None
        points = [event["values"] for event in counts["history"] if event["kind"] == "point"]
        memory = max(point.get("memory_gb", 0) for point in points)
        return Result(step_seconds(counts), [point["loss"] for point in points if "loss" in point], memory, bits)

    def peer(self, command, pass_size, **request):
        shared = {
            "tokens": [self.tokens.stage, self.tokens.key],
            "tokenizer": str(self.tokenizer.path),
            "vocab_size": self.tokens.vocab_size,
            "model": str(self.base),
            "out": str(self.folder / "theirs"),
            "keep": False,
            "precision": HARDWARE.best_precision,
            "batch_size": self.batch_size,
            "micro_batch": min(pass_size, self.batch_size),
            "steps": self.steps,
        }
        told = run_peer(shared | self.shape.model_dump() | self.rates | request, command)
        return Result(told["step_seconds"], told["losses"], told.get("memory_gb"), told.get("holdout_bits_per_byte"))

    def transformers(self):
        require("liger_kernel")
        return self.peer(PEER_TRAINERS, self.options.pass_size, liger=True, pad_to=None)

    def trl(self):
        require("trl")
        flash = bool(find_spec("flash_attn"))
        sft = {"padding_free": flash, "max_length": None}
        return self.peer(
            PEER_TRAINERS, self.options.pass_size, sft=sft, flash=flash, liger=bool(find_spec("liger_kernel"))
        )

    def nanochat(self):
        if not self.options.nanochat:
            raise NotRun("missing: give its folder with --nanochat")
        return self.peer(NANOCHAT, 32, nanochat=str(self.options.nanochat.resolve()))

    def kernels(self, *names):
        return {f"lmkiln, {name} kernels": partial(self.lmkiln, kernels=name) for name in names}

    @property
    def peers(self):
        return {"transformers with Liger": self.transformers, "TRL": self.trl}


def require(package):
    if not find_spec(package):
        raise NotRun(f"missing: {package} is not installed")


def chat_contest(options, folder, shape, **settings):
    source = chats.of_mixed_lengths(options.data, folder / "chats.jsonl", longest=2 if options.tiny else 24)
    texts = [turn["content"] for line in source.read_text().splitlines() for turn in json.loads(line)["messages"]]
    save_random_model("tiny" if options.tiny else shape, base := folder / "base", texts, end="<|im_end|>")
    recipe = {
        "name": "chats",
        "data.source": source,
        "model.pretrained": str(base),
        "tokenizer.chat_template": "chatml",
    }
    return Contest(options, folder, ([], recipe), 2048, base=base, **settings)


def small_lora(options, folder):
    """LoRA of rank 16 on Qwen3-0.6B"""
    contest = chat_contest(options, folder, "Qwen3-0.6B", batch_size=32, steps=24, lora=LORA)
    return contest, contest.kernels("standard", "fused", "graphed") | contest.peers


def full(options, folder):
    """A full fine-tune of Llama-3.2-1B"""
    contest = chat_contest(options, folder, "Llama-3.2-1B", batch_size=32, steps=16)
    return contest, contest.kernels("fused") | contest.peers


def large_lora(options, folder):
    """LoRA of rank 16 on Qwen3-8B"""
    contest = chat_contest(options, folder, "Qwen3-8B", batch_size=16, steps=8, lora=LORA)
    return contest, contest.kernels("fused") | {
        "lmkiln, held to 22 GiB": partial(contest.lmkiln, memory_gb=22 * GIB - CUDA_CONTEXT_GB),
        "lmkiln with nf4, held to 10 GiB": partial(contest.lmkiln, "nf4", memory_gb=10 * GIB - CUDA_CONTEXT_GB),
    }


def coco(options, folder):
    """coco, on GPT-2"""
    captions = (options.data / "coco/coco_30k.csv").read_text("utf-8").splitlines()
    levels = [
        f"Similarity: {level}, Aesthetic: {level}, DeQA Quality: {level}, Query:" for level in ("low", "medium", "high")
    ]
    save_random_model("tiny" if options.tiny else "GPT-2", base := folder / "base", captions + 100 * levels)
    recipe = ["coco"], {"data.source": options.data / "coco/data.pt", "model.pretrained": str(base)}
    contest = Contest(options, folder, recipe, 128, batch_size=2048, steps=40, base=base)
    return contest, contest.kernels("standard", "graphed")


def scratch_contest(options, folder, corpus, steps):
    depth, context, vocabulary = (2, 64, 512) if options.tiny else (12, 2048, 32768)
    recipe = [], {"name": "scratch", "data.source": corpus, "tokenizer.vocab_size": vocabulary}
    return Contest(options, folder, recipe, context, batch_size=128, steps=steps, depth=depth)


def scratch(options, folder):
    """From scratch at depth 12"""
    contest = scratch_contest(options, folder, options.data / ("wikitext-2" if options.tiny else "books"), steps=12)
    return contest, {"lmkiln": partial(contest.lmkiln, compile=not options.tiny), "nanochat": contest.nanochat}


def quality(options, folder):
    """From scratch on 100M tokens"""
    if not options.corpus:
        raise NotRun("missing: give that much text with --corpus")
    contest = scratch_contest(options, folder, options.corpus, steps=400)
    if contest.tokens.train_tokens < contest.steps * contest.step_tokens:
        raise NotRun(f"missing: --corpus has only {contest.tokens.train_tokens:,} tokens")
    return contest, {"lmkiln": partial(contest.lmkiln, scored=True), "nanochat": contest.nanochat}


ROWS = {row.__name__: row for row in (small_lora, full, scratch, coco, large_lora, quality)}


def in_time(work, deadline):
    """What it gives, or in words why it gave nothing. One contender's failure does not cost the others' figures."""

    def give_up(*_):
        raise NotRun("no time was left: name its row alone")

    signal.signal(signal.SIGALRM, give_up)
    try:
        signal.setitimer(signal.ITIMER_REAL, left) if (left := deadline - time.monotonic()) > 0 else give_up()
        return work()
    except NotRun as reason:
        return str(reason)
    except (KilnError, SystemExit) as error:
        print(error, file=sys.stderr)
        return f"failed: {first_line(error)[:80]}"
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def later_half(values):
    return values[len(values) // 2 :]


def cells(contest, results, best_peer):
    seconds, last = step_time(results), results[-1]
    rate = contest.step_tokens / seconds
    notes = [f"{best_peer / seconds:.2f}x the best peer"] if best_peer else []
    if (depth := contest.shape.depth) and HARDWARE.peak_flops:
        attention = 12 * depth * width_at(depth) * contest.shape.context_length
        flops = 6 * matrix_parameters(depth, contest.tokens.vocab_size) + attention
        notes.append(f"{rate * flops / HARDWARE.peak_flops:.0%} of the peak, at lmkiln's FLOPs")
    if last.bits_per_byte:
        notes.append(f"{last.bits_per_byte:.4f} bits per byte in {seconds * contest.steps:.0f} s of steps")
    memory = f"{last.memory_gb / GIB:.1f}" if last.memory_gb else ""
    loss = statistics.mean(later_half(last.losses))
    return [f"{rate:,.0f}", f"{contest.batch_size / seconds:,.1f}", f"{loss:.3f}", memory, "; ".join(notes)]


def step_time(results):
    return statistics.median(statistics.median(later_half(each.step_seconds)) for each in results)


def compare(row, options, folder, deadline):
    if isinstance(made := in_time(partial(row, options, folder), deadline), str):
        return [[row.__doc__, *[""] * 5, made]]
    contest, contenders = made
    turns = [{name: in_time(run, deadline) for name, run in contenders.items()} for _ in range(options.rounds)]
    results = {name: [turn[name] for turn in turns if isinstance(turn[name], Result)] for name in contenders}
    best_peer = min((step_time(some) for name, some in results.items() if some and "lmkiln" not in name), default=None)
    return [
        [row.__doc__, name, *(cells(contest, some, best_peer) if some else [*[""] * 4, turns[0][name]])]
        for name, some in results.items()
    ]


def main():
    parser = argument_parser(__doc__)
    parser.set_defaults(rounds=1)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; by default all")
    parser.add_argument("--minutes", type=float, default=9.5, help="what is not done by then is reported as such")
    parser.add_argument("--tiny", action="store_true", help="tiny models and no compiler, to try it out on a CPU")
    parser.add_argument("--nanochat", type=Path, help="a checkout of nanochat")
    parser.add_argument("--corpus", type=Path, help="text of at least 105M tokens, for the row quality")
    parser.add_argument("--pass-size", type=int, default=8, help="the chats in one pass of a peer")
    options, table = parser.parse_args(), []
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    if HARDWARE.device.type != "cuda" and not options.tiny:
        parser.error("torch finds no CUDA GPU. --tiny runs without one")
    os.environ |= {"HF_HUB_OFFLINE": "1"} | ({"TORCHDYNAMO_DISABLE": "1"} if options.tiny else {})
    print(f"{HARDWARE.name}, {HARDWARE.best_precision}{', tiny models' * options.tiny}", end="; ")
    print_setting("torch", "transformers", "peft")
    deadline = time.monotonic() + 60 * options.minutes
    for name in options.rows or ROWS:
        with tempfile.TemporaryDirectory() as folder:
            table += compare(ROWS[name], options, Path(folder), deadline)
    print_table(["Work", "Loop", "Tokens a second", "Examples a second", "Loss", "GiB", "Notes"], table)


if __name__ == "__main__":
    main()
