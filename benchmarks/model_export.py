"""`lmkiln export model --format gguf` against llama.cpp's convert_hf_to_gguf.py, each as a whole command.

The models are SmolLM2-135M-Instruct, and random weights with its tokenizer in layers of Llama 3.2 1B's shape. The two
programs' weights must be the same, byte for byte.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
from harness import argument_parser, print_setting, print_table

from lmkiln.data.templates import PromptFormat
from lmkiln.models.files import fetch_model, tokenizer_folder
from lmkiln.sources.repos import resolve_repo

LMKILN = Path(sys.executable).with_name("lmkiln")
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
# A child's peak memory starts at its parent's, so a small process starts the command.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def save_model(folder, layers):
    """As a run of lmkiln leaves it. Without `layers`, the real one."""
    repo = resolve_repo(REAL)
    real = fetch_model(repo)
    shutil.copytree(tokenizer_folder(repo), folder, copy_function=shutil.copyfile)
    PromptFormat(is_chat=True).save(folder)
    config = json.loads((real / "config.json").read_bytes()) | (LAYER | {"num_hidden_layers": layers} if layers else {})
    (folder / "config.json").write_text(json.dumps(config))
    if not layers:
        shutil.copyfile(real / "model.safetensors", folder / "model.safetensors")
        return
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        weights = dict(LlamaForCausalLM(LlamaConfig(**config)).named_parameters())
    noise = (torch.randn(max(map(torch.numel, weights.values()))) * 0.02).bfloat16()
    filled = {name: noise[: each.numel()].view(each.shape).clone() for name, each in weights.items()}
    save_file(filled, folder / "model.safetensors")


def measure(command, environment):
    """Its seconds, and its peak memory in bytes."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", PEAK, *map(str, command)], env=environment, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode()[-2000:])
    return time.perf_counter() - started, int(done.stdout)


def check_same(ours, theirs):
    first, second = ({each.name: each.data for each in gguf.GGUFReader(path).tensors} for path in (ours, theirs))
    if first.keys() != second.keys() or not all(np.array_equal(first[name], second[name]) for name in first):
        sys.exit("The two programs wrote different weights.")


def compare(model, quantize, options, environment):
    out = model.with_name("out")
    ours, theirs = out / f"model-{quantize}.gguf", out / "theirs.gguf"
    commands = [
        ([LMKILN, "export", "model", model, "--out", out, "--format", "gguf", "--quantize", quantize], os.environ),
        ([sys.executable, options.converter, model, "--outfile", theirs, "--outtype", quantize], environment),
    ]
    rounds = []
    for _ in range(options.rounds):
        shutil.rmtree(out, ignore_errors=True)
        rounds.append([measure(*command) for command in commands])
    check_same(ours, theirs)
    (seconds, memory), (their_seconds, their_memory) = np.median(rounds, axis=0)
    times = f"{their_seconds:.1f} s", f"{seconds:.1f} s", f"{their_seconds / seconds:.1f}x"
    return [*times, f"{their_memory / 1e6:,.0f} MB", f"{memory / 1e6:,.0f} MB"]


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("converter", type=Path, help="convert_hf_to_gguf.py, in a checkout of llama.cpp")
    parser.add_argument("--packages", default=os.environ.get("TRANSFORMERS_4", ""), help="a folder of what it pins")
    parser.add_argument("--layers", type=int, nargs="+", default=[0, 4, 16], help="0 is the real model")
    parser.add_argument("--types", nargs="+", default=["f16", "q8_0"])
    options, rows = parser.parse_args(), []
    environment = os.environ | {"PYTHONPATH": options.packages, "PYTHONDONTWRITEBYTECODE": ""}
    # Leaves its bytecode compiled, as an installed program's is.
    measure([sys.executable, options.converter, "--print-supported-models"], environment)
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["LMKILN_HOME"] = scratch
            save_model(model := Path(scratch, "model"), layers)
            gigabytes = (model / "model.safetensors").stat().st_size / 1e9
            name = f"{f'{layers} layers' if layers else 'SmolLM2-135M'}, {gigabytes:.1f} GB"
            rows += [[name, each, *compare(model, each, options, environment)] for each in options.types]
    print_setting("gguf", "numpy")
    print_table(["Model", "Type", "The converter", "lmkiln", "lmkiln is", "Its memory", "lmkiln's"], rows)


if __name__ == "__main__":
    main()
