"""The choices that change only speed: the size of a forward pass, and whether to compile."""

import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from transformers import PreTrainedModel

from lmkiln.training.hardware import Hardware
from lmkiln.training.job import Job, Plan

# Beyond these, a larger pass is no faster.
MOST_TOKENS = {"cpu": 4096, "mps": 8192, "cuda": 65536}
# Runs shorter than this, in seconds, would not win back the time that compiling takes.
COMPILE_FROM = {"cpu": 120, "cuda": 30}


def micro_batch_tokens(job: Job, plan: Plan, model: PreTrainedModel, fast: bool, hardware: Hardware) -> int:
    if not (tokens := job.execution.micro_batch_tokens):
        config = model.config
        layers = 2 if job.execution.activation_checkpointing else config.num_hidden_layers
        token_bytes = layers * config.hidden_size * (100 if plan.precision == "fp32" else 70)
        token_bytes += 0 if fast else 16 * config.vocab_size
        room = hardware.activation_bytes(resident_bytes=18 * model.num_parameters())
        tokens = 1 << (int(max(room / token_bytes, 256)).bit_length() - 1)
        tokens = min(tokens, MOST_TOKENS[hardware.device.type])
    return max(1, tokens >> job.halvings)


def should_compile(job: Job, hardware: Hardware, one_shape: bool, expected_seconds: float) -> bool:
    """Unasked, only rows of one shape are compiled. A forest's size varies, and gains too little for that cost."""
    if job.execution.compile != "auto":
        return job.execution.compile
    kind = hardware.device.type
    return one_shape and kind in COMPILE_FROM and expected_seconds >= COMPILE_FROM[kind] and has_compiler(kind)


def has_compiler(kind: str) -> bool:
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    compiler = shutil.which("clang++" if sys.platform == "darwin" else "g++")
    return bool(headers and compiler and (kind == "cpu" or find_spec("triton")))
