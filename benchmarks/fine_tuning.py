"""Fine-tuning: lmkiln beside transformers.Trainer and TRL's SFTTrainer.

Every contender takes the same examples in each step, in the same precision, without dropout.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import chats
from harness import alternate, argument_parser, print_setting, print_table
from training_runs import plain_scores, prepared, run_peer, step_seconds, train_with_lmkiln

from lmkiln.data.tokens import open_tokens
from lmkiln.evaluation.validation_set import validation_set
from lmkiln.models.devices import Hardware, choose_device
from lmkiln.models.files import fetch_model
from lmkiln.recipe.model import Shape
from lmkiln.recipe.training import Training
from lmkiln.sources.repos import resolve_repo
from lmkiln.training.launcher import MALLOC_SETTINGS

CONTEXT, RATE = 512, 1e-4
HARDWARE = Hardware(choose_device())
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M"
CHATS = {"system-prompt": chats.with_system_prompt, "nothing-shared": chats.sharing_nothing}
SFT_SETTINGS = {"padded to the longest": {}, "padding-free": {"padding_free": True}}


class Contest:
    def __init__(self, options, out):
        work = options.work or out
        self.tokenizer, self.tokens = prepared(work, partial(recipe_for, options, work))
        model = options.model or (CHAT_MODEL if options.job in CHATS else "openai-community/gpt2")
        self.model, self.out = fetch_model(resolve_repo(model)), out

    def lmkiln(self, batch_size, steps):
        rates = {"lr": RATE, "warmup": 0, "schedule": "linear"}
        settings = Training(steps=steps, batch_size=batch_size, evaluate_every=steps, compile=False, **rates)
        shape, out = Shape(context_length=CONTEXT), self.out / "ours"
        return step_seconds(train_with_lmkiln(self.tokenizer, self.tokens, self.model, shape, settings, out))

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
            "batch_size": batch_size,
            "steps": steps,
        }
        return run_peer(request | setting)["step_seconds"]


def recipe_for(options, work):
    if options.job not in CHATS:
        return ["coco"], {"data.source": options.data / "coco/data.pt"}
    source = CHATS[options.job](options.data, work / "chats.jsonl")
    return [], {
        "name": "chats",
        "data.source": source,
        "model.pretrained": CHAT_MODEL,
        "tokenizer.chat_template": "chatml",
    }


def peer_speed(contest, setting, batch_size, options):
    """A peer is slow, so it takes few steps. It is credited with its fastest."""
    steps = max(2, options.steps * options.batch_sizes[0] // batch_size)
    return batch_size / min(contest.peer(setting, batch_size, steps))


def lmkiln_speed(contest, batch_size, options):
    return batch_size / statistics.median(contest.lmkiln(batch_size, 3 * options.steps))


def best_setting(contest, settings, options):
    speeds = {name: peer_speed(contest, each, options.batch_sizes[0], options) for name, each in settings.items()}
    print("Tried: " + "; ".join(f"{name}: {speed:,.1f}" for name, speed in speeds.items()) + "\n")
    best = max(speeds, key=speeds.get)
    return best, settings[best]


def tuned_peers(contest, options):
    sft = {
        f"TRL, {name}, {size} a pass": {"sft": setting, "micro_batch": size}
        for name, setting in SFT_SETTINGS.items()
        for size in options.pass_sizes
    }
    name, setting = best_setting(contest, sft, options)
    peers = {name: setting}
    if options.job not in CHATS:
        padded = {f"Trainer, padded to 65, {n} a pass": {"pad_to": 65, "micro_batch": n} for n in options.pass_sizes}
        peers = dict([best_setting(contest, padded, options)]) | peers
    if HARDWARE.device.type == "cpu":
        peers["That TRL, with lmkiln's malloc settings"] = setting | {"environment": MALLOC_SETTINGS}
    return peers


def compare_speed(contest, peers, batch_size, options):
    runs = {"lmkiln": partial(lmkiln_speed, contest, batch_size, options)}
    for name, setting in peers.items():
        runs[name] = partial(peer_speed, contest, setting, batch_size, options)
    speeds = alternate(runs, options.rounds)
    return [[batch_size, name, f"{speed:,.1f}", f"{speeds['lmkiln'] / speed:.1f}x"] for name, speed in speeds.items()]


def compare_quality(contest, peers, batch_size, steps):
    name, setting = next(iter(peers.items()))
    text = validation_set(open_tokens(contest.tokens, "holdout"), CONTEXT, most_bytes=10_000)
    contest.lmkiln(batch_size, steps)
    contest.peer(setting, batch_size, steps)
    ours, theirs = (plain_scores(contest.out / split_name, text)["holdout_loss"] for split_name in ("ours", "theirs"))
    print(f"Held-out loss after {steps} steps: {ours:.4f}; {name}: {theirs:.4f} ({ours / theirs - 1:+.2%})")


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("job", choices=["coco", *CHATS])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--pass-sizes", type=int, nargs="+", default=[16, 32, 64], help="to try for the peers")
    parser.add_argument("--steps", type=int, default=3, help="of a peer's timed run; lmkiln takes three times as many")
    parser.add_argument("--quality-steps", type=int, default=20, help="0 leaves the comparison of losses out")
    parser.add_argument("--model", help="another folder or Hub repo with the job's tokenizer")
    parser.add_argument("--work", type=Path, help="a folder that keeps the tokens for later runs")
    options = parser.parse_args()
    print(f"{HARDWARE.name}, {HARDWARE.best_precision}", end="; ")
    print_setting("torch", "transformers", "trl")
    with tempfile.TemporaryDirectory() as out:
        contest = Contest(options, Path(out))
        peers = tuned_peers(contest, options)
        rows = [row for size in options.batch_sizes for row in compare_speed(contest, peers, size, options)]
        print_table(["Examples a step", "Loop", "Examples a second", "lmkiln is"], rows)
        if options.quality_steps:
            compare_quality(contest, peers, options.batch_sizes[0], options.quality_steps)


if __name__ == "__main__":
    main()
