"""Training from scratch on the books: time to a held-out score, and speed on an identical model.

Each peer trains for a fixed number of steps. lmkiln then gets the shortest horizon on a ladder that scores at least as
well. Times are those of whole processes, with imports and compiling, from an empty compiler cache.
"""

import os
import shlex
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from harness import alternate, argument_parser, print_setting, print_table, seconds_of
from training_runs import plain_scores, prepared, run_peer, step_seconds, train_with_lmkiln

from lmkiln.data.tokens import open_tokens
from lmkiln.evaluation.validation_set import validation_set
from lmkiln.models.architectures import config_values
from lmkiln.models.building import new_model
from lmkiln.models.devices import DTYPES, Hardware, choose_device
from lmkiln.models.parameters import flops_per_token
from lmkiln.recipe.model import Shape
from lmkiln.recipe.training import Training

LADDER = 1.25
HARDWARE = Hardware(choose_device())


class Contest:
    def __init__(self, options, depth, out):
        books = {"name": "books", "data.source": options.data / "books", "tokenizer.vocab_size": options.vocabulary}
        self.tokenizer, self.tokens = prepared(options.work or out / "work", lambda: ([], books))
        self.options, self.depth, self.out = options, depth, out
        self.text = validation_set(open_tokens(self.tokens, "holdout"), options.context)

    def lmkiln(self, **settings):
        shape = Shape(depth=self.depth, context_length=self.options.context)
        return train_with_lmkiln(self.tokenizer, self.tokens, None, shape, Training(**settings), self.out / "model")

    def peer(self, command=None, **request):
        shared = {
            "tokens": [self.tokens.stage, self.tokens.key],
            "tokenizer": str(self.tokenizer.path),
            "vocab_size": self.options.vocabulary,
            "depth": self.depth,
            "context_length": self.options.context,
            "pad_to": self.options.context,
            "batch_size": self.options.rows,
            "micro_batch": min(self.options.rows, self.options.pass_rows),
            "precision": HARDWARE.best_precision,
            "model": str(self.out / "start"),
            "out": str(self.out / "model"),
        }
        return run_peer(shared | request, *([command] if command else []))

    def save_start(self, architecture, config):
        torch.manual_seed(0)
        values = config_values(architecture, self.depth, self.options.context, config)
        (model := new_model(architecture, values, self.options.vocabulary)).save_pretrained(self.out / "start")
        return model

    def timed(self, run):
        """The seconds that it takes, and the bits per byte of the model that it leaves."""
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=self.out)
        return seconds_of(run), plain_scores(self.out / "model", self.text)["holdout_bits_per_byte"]


def gpt2_result(contest, steps):
    width = config_values("gpt2", contest.depth, 1, {})["n_embd"]
    contest.save_start("gpt2", {"n_head": width // 64, "tie_word_embeddings": True})
    run = partial(contest.peer, steps=steps, schedule="cosine", warmup=steps // 10)
    results = {rate: contest.timed(partial(run, lr=rate)) for rate in contest.options.rates}
    scores = ", ".join(f"{score:.3f} at {rate:g}" for rate, (_, score) in results.items())
    print(f"At depth {contest.depth}, GPT-2 scores {scores}.\n")
    best = min(results, key=lambda rate: results[rate][1])
    return f"GPT-2 in Trainer, AdamW at {best:g}, {steps} steps", *results[best]


def other_result(contest, steps):
    """It scores the same held-out text itself, and says how long its training process took."""
    name, command = contest.options.other
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=contest.out)
    result = contest.peer(shlex.split(command), steps=steps)
    return f"{name}, {steps} steps", result["seconds"], result["bits_per_byte"]


def race(contest, peer, first_tokens):
    name, their_seconds, target = peer
    tokens = first_tokens
    while True:
        seconds, score = contest.timed(partial(contest.lmkiln, epochs=tokens / contest.tokens.counts["train_tokens"]))
        if score <= target:
            break
        tokens *= LADDER
    theirs, mine = f"{target:.3f} in {their_seconds:.0f} s", f"{score:.3f} in {seconds:.0f} s"
    return [contest.depth, name, theirs, f"{mine} ({tokens:,.0f} tokens)", f"{their_seconds / seconds:.1f}x"]


def matrix_rate():
    size = 2048 if HARDWARE.device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=HARDWARE.device).to(DTYPES[HARDWARE.best_precision])
    return 2 * size**3 / min(seconds_of(lambda: (matrix @ matrix)[0, 0].item()) for _ in range(20))


def compare_speed(contest):
    options, flops = contest.options, flops_per_token(contest.save_start("qwen3", {}), contest.options.context)

    def ours(optimizer, compiled):
        settings = {"steps": options.speed_steps, "batch_size": options.rows, "optimizer": optimizer}
        return step_seconds(contest.lmkiln(**settings, compile=compiled))

    def theirs(compiled):
        return contest.peer(steps=options.speed_steps, lr=1e-3, compile=compiled)["step_seconds"]

    def tokens_per_second(run, compiled):
        return options.rows * options.context / statistics.median(run(compiled)[options.speed_steps // 2 :])

    kinds = {"Trainer": theirs, "lmkiln with AdamW": partial(ours, "adamw"), "lmkiln with Muon": partial(ours, "muon")}
    runs = {
        name + ", compiled" * compiled: partial(tokens_per_second, run, compiled)
        for name, run in kinds.items()
        for compiled in (False, True)
    }
    runs = {name: run for name, run in runs.items() if name not in options.without}
    speeds, rate = alternate(runs, options.rounds), HARDWARE.peak_flops or matrix_rate()
    return [
        [
            contest.depth,
            name,
            f"{speed:,.0f}",
            f"{speed / speeds['Trainer']:.2f}x",
            f"{speed * flops / rate:.0%} of {rate / 1e12:.3g} TFLOP/s",
        ]
        for name, speed in speeds.items()
    ]


def parse_options():
    parser = argument_parser(__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[4, 6])
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--rows", type=int, default=16, help="in a peer's step, and in both splits' steps for speed")
    parser.add_argument("--pass-rows", type=int, default=16, help="the most that a peer takes in one pass")
    parser.add_argument("--vocabulary", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=300, help="a peer's horizon; 0 leaves the race out")
    parser.add_argument("--speed-steps", type=int, default=16, help="0 leaves the speeds out")
    parser.add_argument("--without", nargs="*", default=[], help='contenders in speed, such as "Trainer, compiled"')
    parser.add_argument("--rates", type=float, nargs="*", default=[5e-4, 1e-3, 2e-3], help="for GPT-2")
    parser.add_argument("--other", nargs=2, metavar=("NAME", "COMMAND"), help="a peer from outside this repository")
    parser.add_argument("--work", type=Path, help="a folder that keeps the tokens for later runs")
    return parser.parse_args()


def main():
    options, races, speeds = parse_options(), [], []
    print(f"{HARDWARE.name}, {HARDWARE.best_precision}", end="; ")
    print_setting("torch", "transformers")
    their_tokens = options.steps * options.rows * options.context
    with tempfile.TemporaryDirectory() as out:
        for contest in (Contest(options, depth, Path(out)) for depth in options.depths):
            if options.steps and options.rates:
                races.append(race(contest, gpt2_result(contest, options.steps), their_tokens / 12))
            if options.steps and options.other:
                races.append(race(contest, other_result(contest, options.steps), their_tokens / 4))
            speeds += compare_speed(contest) if options.speed_steps else []
    print_table(["Depth", "Peer", "Its bits per byte", "lmkiln's", "lmkiln is"], races)
    print_table(["Depth", "Loop", "Tokens a second", "Over Trainer", "Of the peak or measured matrix rate"], speeds)


if __name__ == "__main__":
    main()
