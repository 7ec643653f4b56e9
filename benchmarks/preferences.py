"""DPO: lmkiln beside TRL's DPOTrainer, each with the reference model's pass.

Both get the same ids, the same pairs in each step, and the same rates and precision. Starting the processes, loading
the model and held-out scores are timed for neither.
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from harness import alternate, argument_parser, print_setting, print_table
from peer_trainers import StepTimer, arguments_of
from safetensors.torch import load_file
from training_runs import prepared, run_peer, train_with_lmkiln

from lmkiln.data.batching import TrainingSet
from lmkiln.data.tokens import TokenFiles, open_tokens
from lmkiln.models.building import load_model
from lmkiln.models.devices import Hardware, choose_device
from lmkiln.models.files import fetch_model
from lmkiln.models.frozen import thaw
from lmkiln.models.kernels import quick_fp32
from lmkiln.models.loss import SummedLoss
from lmkiln.recipe.model import Shape
from lmkiln.recipe.training import Execution, TrainConfig, Training
from lmkiln.sources.repos import resolve_repo
from lmkiln.store.opening import open_store
from lmkiln.store.stage import Unhashed
from lmkiln.training.launcher import MALLOC_SETTINGS
from lmkiln.training.reference import reference_scores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each file, and the share of it that gives a few held-out pairs.
FILES = {"hh-rlhf": ("harmless-base-test.jsonl.gz", 0.003), "demo": ("dpo_en_demo.json", 0.015)}
# The context and beta are TRL's defaults.
CONTEXT, BETA, RATE = 1024, 0.1, 1e-5
HARDWARE = Hardware(choose_device())


class Contest:
    def __init__(self, options, out):
        name, fraction = FILES[options.file]
        recipe = {"name": "pairs", "data.source": options.data / "chats" / name, "model.pretrained": options.model}
        recipe |= {"data.holdout.fraction": fraction}
        self.tokenizer, tokens = prepared(out, lambda: ([], recipe))
        self.tokens, self.options, self.out = TokenFiles.of(tokens), options, out
        # In fp32, so that neither's small changes are rounded away when it is saved.
        widened(fetch_model(resolve_repo(options.model))).save_pretrained(out / "base")

    def lmkiln(self):
        horizon, shape = {"steps": self.options.steps, "batch_size": self.options.pairs}, Shape(context_length=CONTEXT)
        inputs = self.tokens, self.tokenizer, resolve_repo(str(self.out / "base")), shape
        reference = reference_scores(*inputs, TrainConfig(objective="dpo", **horizon), Unhashed(Execution()))
        settings = Training(**horizon, lr=RATE, beta=BETA, warmup=0, schedule="linear", evaluate_every=horizon["steps"])
        counts = train_with_lmkiln(
            self.tokenizer, self.tokens, self.out / "base", shape, settings, self.out / "ours", reference.key
        )
        # Or the next round would find it in the store.
        shutil.rmtree(reference.path)
        return reference.counts["train_seconds"] + counts["train_seconds"]

    def trl(self, setting, steps=None, pairs=None):
        request = {
            "tokens": [self.tokens.stage, self.tokens.key],
            "tokenizer": str(self.tokenizer.path),
            "model": str(self.out / "base"),
            "out": str(self.out / "theirs"),
            "precision": HARDWARE.best_precision,
            "lr": RATE,
            "schedule": "linear",
            "batch_size": pairs or self.options.pairs,
            "steps": steps or self.options.steps,
            "environment": MALLOC_SETTINGS,
            "settings": setting,
        }
        return run_peer(request, [sys.executable, __file__, "--peer"])["seconds"]

    def margins(self, folder):
        """On the held-out pairs, through transformers' own forward pass in fp32."""
        data = TrainingSet(open_tokens(self.tokens, "holdout"), CONTEXT)
        examples, log_probs = data.examples(np.arange(len(data.tokens))), np.zeros(len(data.tokens))
        loss = SummedLoss(load_model(self.out / folder, device=HARDWARE.device), fast=False)
        with torch.no_grad(), quick_fp32(HARDWARE.device):
            for batch in loss.layout(False, 256).micro_batches(examples):
                log_probs[batch.members] = loss(batch.to(HARDWARE.device), lambda each: each).cpu()
        return log_probs[::2] - log_probs[1::2]

    def change(self, folder):
        before, after = (load_file(self.out / name / "model.safetensors") for name in ("base", folder))
        return torch.cat([(after[name] - weight).flatten() for name, weight in before.items()])


def widened(folder):
    return thaw(load_model(folder)).float()


def pairs_of_steps(request):
    """Within a step the order changes nothing, so each is sorted by length: that spares TRL padding."""
    tokens = open_tokens(TokenFiles.of(open_store().find(*request["tokens"])), "train")
    for index in range(request["steps"]):
        numbers = TrainingSet(tokens, CONTEXT).numbers(index, request["batch_size"], seed=0).reshape(-1, 2).tolist()
        pairs = [[tokens.example(number) for number in pair] for pair in numbers]
        for (chosen, learned), (rejected, also_learned) in sorted(pairs, key=lambda pair: max(len(i) for i, _ in pair)):
            start = learned.argmax()
            answers = {"chosen_ids": chosen[learned].tolist(), "rejected_ids": rejected[also_learned].tolist()}
            yield {"prompt_ids": chosen[:start].tolist(), **answers}


def train_with_trl(request, micro_batch, precompute):
    import datasets
    import transformers
    import trl

    class OnGivenIds(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *arguments, **options):
            return dataset

        def _precompute_ref_logps(self, *arguments, **options):
            started = time.perf_counter()
            dataset = super()._precompute_ref_logps(*arguments, **options)
            seconds.append(time.perf_counter() - started)
            return dataset

    seconds, timer, folder = [], StepTimer(), Path(request["model"])
    settings = {"beta": BETA, "max_length": CONTEXT + 1, "precompute_ref_log_probs": precompute}
    trainer = OnGivenIds(
        model := widened(folder),
        None if precompute else widened(folder),
        trl.DPOConfig(**arguments_of(request | {"micro_batch": micro_batch}), **settings),
        train_dataset=datasets.Dataset.from_list(list(pairs_of_steps(request))),
        processing_class=transformers.AutoTokenizer.from_pretrained(request["tokenizer"]),
        callbacks=[timer],
    )
    trainer.train()
    model.save_pretrained(request["out"])
    return sum(seconds) + timer.times[-1] - timer.times[0]


def tuned_trl(contest, options):
    settings = [(size, precompute) for size in options.pass_sizes for precompute in options.precompute]
    names = [f"{size} a pass, reference {'first' if first else 'in each step'}" for size, first in settings]
    if len(settings) == 1:
        return names[0], settings
    seconds = contest.trl(settings, steps=1, pairs=max(*options.pass_sizes, options.pairs // 2))
    print(
        "Tried for TRL, in seconds: " + "; ".join(f"{a}: {b:.1f}" for a, b in zip(names, seconds, strict=True)) + "\n"
    )
    best = int(np.argmin(seconds))
    return names[best], [settings[best]]


def compare_quality(contest):
    base = contest.margins("base")
    ours, theirs = (np.logaddexp(0, -BETA * (contest.margins(each) - base)).mean() for each in ("ours", "theirs"))
    alike = torch.cosine_similarity(*(contest.change(each).double() for each in ("ours", "theirs")), dim=0)
    print(
        f"DPO loss on {len(base)} held-out pairs: {ours:.4f}; TRL: {theirs:.4f}. "
        f"The changes to the weights have a cosine of {alike:.3f}."
    )


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("file", choices=FILES)
    parser.add_argument("--pairs", type=int, default=8, help="in a step")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--pass-sizes", type=int, nargs="+", default=[1, 2], help="to try for TRL, in pairs")
    parser.add_argument("--precompute", type=int, nargs="+", default=[0, 1], help="its precompute_ref_log_probs")
    parser.add_argument("--model", default=MODEL, help="a folder or Hub repo with a chat template")
    parser.set_defaults(rounds=1)
    options = parser.parse_args()
    print(f"{HARDWARE.name}, {HARDWARE.best_precision}", end="; ")
    print_setting("torch", "transformers", "trl")
    with tempfile.TemporaryDirectory() as out:
        contest = Contest(options, Path(out))
        name, setting = tuned_trl(contest, options)
        runs = {"lmkiln": contest.lmkiln, f"TRL, {name}": lambda: contest.trl(setting)[0]}
        seconds, pairs = alternate(runs, options.rounds), options.steps * options.pairs
        rows = [[who, f"{pairs / each:.2f}", f"{each / seconds['lmkiln']:.1f}x"] for who, each in seconds.items()]
        print_table([f"{options.steps} steps of {options.pairs} pairs", "Pairs a second", "lmkiln is"], rows)
        compare_quality(contest)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peer"]:
        asked = json.loads(sys.argv[2])
        print(json.dumps({"seconds": [train_with_trl(asked, size, bool(first)) for size, first in asked["settings"]]}))
    else:
        main()
