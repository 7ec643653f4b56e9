"""The memory and the disk that a whole LoRA run takes, on a Llama of a real shape with random weights in bf16.

The run is `lmkiln train` in a new project: it trains two steps, merges, scores the model and its base, draws samples
and registers. Its memory is the sum over all its processes, with the pages of mapped files, read ten times a second.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import chats
import psutil
from harness import argument_parser, print_setting, print_table
from shapes import SHAPES, save_random_model

LOADED = """
import sys
from pathlib import Path
from lmkiln.models import building, frozen
model = building.load_model(Path(sys.argv[1]))
frozen.quantize_nf4(model, model.device)
print(sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())))
"""
CHATS = 24


def project_in(folder, options):
    lines = chats.sharing_nothing(options.data, folder / "all.jsonl").read_text().splitlines(keepends=True)
    (folder / "train.jsonl").write_text("".join(lines[:CHATS]))
    (folder / "holdout.jsonl").write_text("".join(lines[CHATS : CHATS + 2]))
    recipe = {
        "name": "memory",
        "data": {"source": "train.jsonl", "holdout": {"source": "holdout.jsonl"}},
        "tokenizer": {"chat_template": "chatml"},
        "model": {"pretrained": str(folder / "base"), "lora": {"rank": 16}, "context_length": 256},
        "train": {"steps": 2, "batch_size": 4, "evaluate_every": 2, "device": "cpu"},
        "sampling": {"max_new_tokens": 2},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))


def whole_run(folder, settings):
    """The most that all its processes took at once, that the training one took, and what that one expected."""
    home = tempfile.mkdtemp(dir=folder)
    environment = os.environ | {"LMKILN_HOME": home}
    command, peak, training = [Path(sys.executable).with_name("lmkiln"), "train", "recipe.yaml", *settings], 0, 0
    with (folder / "log").open("w") as log:
        run = psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        while run.poll() is None:
            with suppress(psutil.Error):
                sizes = {each: each.memory_info().rss for each in (run, *run.children(recursive=True))}
                peak = max(peak, sum(sizes.values()))
                training = max([training, *(sizes[each] for each in sizes if "lmkiln.training" in each.cmdline())])
            time.sleep(0.1)
    told = (folder / "log").read_text()
    if run.returncode:
        sys.exit(told[-3000:])
    print(told, file=sys.stderr)
    on_disk = {path.stat().st_ino: path.stat().st_size for path in Path(home).rglob("*") if path.is_file()}
    return peak, sum(on_disk.values()), training, float(re.search(r"about ([\d.]+) GB", told)[1]) * 1e9


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="Llama-3.2-1B")
    parser.add_argument("--nf4", choices=["loaded", "run", "no"], default="loaded", help="what to measure with nf4")
    parser.add_argument("settings", nargs="*", help="of the recipe, as KEY=VALUE")
    options = parser.parse_args()
    print_setting("torch", "transformers", "peft", "bitsandbytes")
    with tempfile.TemporaryDirectory() as scratch:
        project_in(folder := Path(scratch), options)
        # In a process of its own, which gives the memory back.
        with ProcessPoolExecutor(1) as pool:
            texts = (folder / "all.jsonl").read_text().splitlines()
            weights = pool.submit(save_random_model, options.shape, folder / "base", texts).result()
        names = ["peak of all processes", "on disk", "peak of the training process", "its estimate of that"]
        rows = [("The base's weights", weights)]
        for run, settings in [("LoRA", []), ("QLoRA", ["model.quantize=nf4"])][: 1 + (options.nf4 == "run")]:
            rows += zip(
                (f"{run}: {name}" for name in names), whole_run(folder, options.settings + settings), strict=True
            )
        if options.nf4 != "no":
            rows.append(
                ("Loaded in nf4", int(subprocess.check_output([sys.executable, "-c", LOADED, folder / "base"])))
            )
    print_table(
        [options.shape, "GB", "Of the weights"],
        ([name, f"{size / 1e9:.2f}", f"{size / weights:.2f}x"] for name, size in rows),
    )


if __name__ == "__main__":
    main()
