"""GPT-2 on conditioned COCO captions: lmkiln beside transformers.Trainer and TRL's SFTTrainer.

Every contender takes the same examples in each step, in the same precision, without dropout.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

from harness import alternate, argument_parser, print_setting, print_table
from training_runs import plain_scores, prepared, run_peer, step_seconds, train_with_lmkiln

from lmkiln.corpus.tokens import open_tokens
from lmkiln.evaluation.holdout import held_out_text
from lmkiln.models.devices import choose_device
from lmkiln.models.files import fetch_model
from lmkiln.recipe.model import Shape
from lmkiln.recipe.training import Training
from lmkiln.sources.repos import resolve_repo
from lmkiln.training.hardware import Hardware
from lmkiln.training.launcher import KEEP_FREED_MEMORY

CONTEXT, RATE = 128, 1e-4
HARDWARE = Hardware(choose_device())
MICRO_BATCHES = [16, 32, 64] if HARDWARE.device.type == "cpu" else [256, 1024]
SFT_SETTINGS = {"padded to the longest": {}, "padding-free": {"padding_free": True}}


class Contest:
    def __init__(self, options, out):
        overrides = {"data.source": options.data / "coco/data.pt"}
        self.tokenizer, self.tokens = prepared(options.work or out / "work", ["coco"], overrides)
        self.model, self.out = fetch_model(resolve_repo(options.model)), out

    def lmkiln(self, batch_size, steps):
        settings = Training(
            steps=steps, batch_size=batch_size, lr=RATE, warmup=0, schedule="linear", evaluate_every=steps
        )
        shape = Shape(context_length=CONTEXT)
        return step_seconds(
            train_with_lmkiln(self.tokenizer, self.tokens, self.model, shape, settings, self.out / "ours")
        )

    def peer(self, setting, batch_size, steps):
        request = {
            "tokens": [self.tokens.stage, self.tokens.key],
            "tokenizer": str(self.tokenizer.path),
            "vocab_size": self.tokens.counts["vocab_size"],
            "model": str(self.model),
            "out": str(self.out / "theirs"),
            "context_length": CONTEXT,
            "precision": HARDWARE.best_precision,
            "lr": RATE,
            "schedule": "linear",
        }
        micro_batch = min(setting["micro_batch"], batch_size)
        return run_peer(request | setting | {"micro_batch": micro_batch, "batch_size": batch_size, "steps": steps})[
            "step_seconds"
        ]


def examples_per_second(run, batch_size, steps):
    """The first steps allocate memory and compile, which a real run does once."""
    return batch_size / statistics.median(run(batch_size, steps)[max(1, steps // 3) :])


def best_setting(contest, settings, batch_size, steps):
    speeds = {
        name: examples_per_second(partial(contest.peer, each), batch_size, steps) for name, each in settings.items()
    }
    print("Tried: " + "; ".join(f"{name}: {speed:,.1f}" for name, speed in speeds.items()) + "\n")
    best = max(speeds, key=speeds.get)
    return {best: settings[best]}


def tuned_peers(contest, batch_size, steps):
    padded = {f"Trainer, padded to 65, {size} a pass": {"pad_to": 65, "micro_batch": size} for size in MICRO_BATCHES}
    sft = {
        f"TRL, {name}, {size} a pass": {"sft": setting, "micro_batch": size}
        for name, setting in SFT_SETTINGS.items()
        for size in MICRO_BATCHES
    }
    return best_setting(contest, padded, batch_size, steps) | best_setting(contest, sft, batch_size, steps)


def compare_speed(contest, peers, batch_size, options):
    runs = {"lmkiln": partial(examples_per_second, contest.lmkiln, batch_size, 4 * options.steps)}
    runs |= {
        name: partial(examples_per_second, partial(contest.peer, each), batch_size, options.steps)
        for name, each in peers.items()
    }
    speeds = alternate(runs, options.rounds)
    return [[batch_size, name, f"{speed:,.1f}", f"{speeds['lmkiln'] / speed:.1f}x"] for name, speed in speeds.items()]


def compare_quality(contest, padded, batch_size, steps):
    text = held_out_text(open_tokens(contest.tokens, "holdout"), CONTEXT, most_bytes=20_000)
    contest.lmkiln(batch_size, steps)
    contest.peer(padded, batch_size, steps)
    ours, theirs = (plain_scores(contest.out / name, text)["holdout_loss"] for name in ("ours", "theirs"))
    print(f"\nLoss after {steps} steps of {batch_size}: {ours:.4f}, padded {theirs:.4f} ({ours / theirs - 1:+.2%})")


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--steps", type=int, default=3, help="of a peer's timed run; lmkiln takes four times as many")
    parser.add_argument("--quality-steps", type=int, default=20)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--work", type=Path, help="a folder that keeps the tokens for later runs")
    options = parser.parse_args()
    print(f"{HARDWARE.name}, {HARDWARE.best_precision}", end="; ")
    print_setting("torch", "transformers", "trl")
    with tempfile.TemporaryDirectory() as out:
        contest = Contest(options, Path(out))
        peers = tuned_peers(contest, options.batch_sizes[0], options.steps)
        (_, padded), (sft_name, sft) = peers.items()
        if HARDWARE.device.type == "cpu":
            peers[f"{sft_name}, with lmkiln's malloc settings"] = sft | {"environment": KEEP_FREED_MEMORY}
        rows = [row for size in options.batch_sizes for row in compare_speed(contest, peers, size, options)]
        print_table(["Examples a step", "Trainer", "Examples a second", "lmkiln is"], rows)
        if options.quality_steps:
            compare_quality(contest, padded, options.batch_sizes[0], options.quality_steps)


if __name__ == "__main__":
    main()
