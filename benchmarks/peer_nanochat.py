"""nanochat's model and optimizer, from a checkout of it, on the rows of lmkiln's steps.

The rates and their schedule are the defaults of its commit 92d63d4.
"""

import json
import math
import sys
import time

import numpy as np
import torch

from lmkiln.data.batching import TrainingSet
from lmkiln.data.tokens import TokenFiles, open_tokens
from lmkiln.evaluation.validation_set import validation_set
from lmkiln.models.architectures import HEAD_SIZE, width_at
from lmkiln.models.devices import choose_device
from lmkiln.store.opening import open_store

RATES = {"embedding_lr": 0.3, "unembedding_lr": 0.008, "matrix_lr": 0.02, "scalar_lr": 0.5}
TUNED_STEP_TOKENS, WEIGHT_DECAY = 2**19, 0.28
WARMUP_STEPS, WIND_DOWN_SHARE, LAST_RATE = 40, 0.65, 0.05
DEVICE = choose_device()


def build(request, vocab_size):
    sys.path.insert(0, request["nanochat"])
    from nanochat.flash_attention import USE_FA3
    from nanochat.gpt import GPT, GPTConfig

    width = width_at(request["depth"])
    sizes = request["context_length"], vocab_size, request["depth"], width // HEAD_SIZE, width // HEAD_SIZE, width
    with torch.device("meta"):
        # Without Flash Attention 3, its windows would only slow it down.
        model = GPT(GPTConfig(*sizes, window_pattern="SSSL" if USE_FA3 else "L"))
    model.to_empty(device=DEVICE).init_weights()
    return model


def schedule(optimizer, step, steps, weight_decay):
    winding = max(0, 1 - (steps - step) / (WIND_DOWN_SHARE * steps))
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"] * min((step + 1) / WARMUP_STEPS, 1 - (1 - LAST_RATE) * winding)
        if group["kind"] == "muon":
            group["momentum"] = 0.85 + 0.12 * step / 400 if step < 400 else 0.97 - 0.07 * winding
            group["weight_decay"] = weight_decay * math.cos(math.pi * step / steps / 2) ** 2


def passes(examples, rows):
    inputs, targets = (torch.from_numpy(each).long().to(DEVICE) for each in (examples.inputs.clip(0), examples.targets))
    return list(zip(inputs.split(rows), targets.split(rows), strict=True))


def main(request):
    files, context = TokenFiles.of(open_store().find(*request["tokens"])), request["context_length"]
    data, model = TrainingSet(open_tokens(files, "train"), context), build(request, files.vocab_size)
    scale = (request["batch_size"] * context / TUNED_STEP_TOKENS) ** 0.5
    optimizer = model.setup_optimizer(**{name: rate * scale for name, rate in RATES.items()})
    compiled, times, losses = torch.compile(model, dynamic=False), [time.perf_counter()], []
    coming = passes(data.step(0, request["batch_size"], seed=0), request["micro_batch"])
    for step in range(request["steps"]):
        schedule(optimizer, step, request["steps"], WEIGHT_DECAY * scale)
        total = 0
        for inputs, targets in coming:
            (loss := compiled(inputs, targets) / len(coming)).backward()
            total += loss.detach()
        optimizer.step()
        model.zero_grad()
        coming = passes(data.step(step + 1, request["batch_size"], seed=0), request["micro_batch"])
        losses.append(total.item())
        times.append(time.perf_counter())
    text = validation_set(open_tokens(files, "holdout"), context)
    with torch.no_grad():
        summed = sum(model(*each, loss_reduction="sum").item() for each in passes(text.examples, 4))
    print(json.dumps({"step_seconds": np.diff(times).tolist(), "losses": losses} | text.scores(summed)))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
