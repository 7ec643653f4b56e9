"""Hostile inputs, read in a process that is itself capped, so that a lost limit fails the test and not the machine."""

import json
import os
import resource
import subprocess
import sys
from codecs import encode

import numpy as np
import pytest
import torch

from lmkiln.runtime.sandbox import confined

CAPS = {resource.RLIMIT_DATA: 3 << 30, resource.RLIMIT_CPU: 40}
DOUBLING = "{% set s = namespace(a='ab') %}{% for _ in range(99) %}{% set s.a = s.a ~ s.a %}{% endfor %}"
TEMPLATES = [
    "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}",
    "{{ 9 ** (9 ** 99) }}",
    "{{ messages[0].content * 10**9 }}",
    "{{ messages[0].content | center(2 * 10**9) }}",
    "{% if messages | length > 2 %}" + DOUBLING + "{% endif %}",
    "{{ messages[0].content * 10**5 }}",
]
RENDER = """
from lmkiln.tokenizer.chat_template import ChatTemplate
from lmkiln.tokenizer.chat_turns import Chat
from lmkiln.tokenizer.spellings import Spellings
def read(source):
    chat = Chat([{"role": "user", "content": "Hello"}] * 3)
    return ChatTemplate({"chat_template": source}, Spellings([])).prompt(chat)
"""
LOAD = """
from lmkiln.data.readers.reading import source_texts
from lmkiln.recipe.data import Origin, Reading
from lmkiln.sources.resolving import resolve_source
def read(path):
    return [len(texts) for texts in source_texts(resolve_source(Origin(source=path)), Reading(), "Reading")]
"""


def outcomes(reader, inputs):
    def cap():
        for kind, most in CAPS.items():
            resource.setrlimit(kind, (most, most))

    script = f"""{reader}
import json, sys, lmkiln
for each in json.load(sys.stdin):
    try:
        print(json.dumps(read(each)))
    except lmkiln.KilnError as error:
        print(json.dumps(str(error)))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], input=json.dumps(inputs), capture_output=True, text=True, preexec_fn=cap
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_template_without_bounds_is_refused_and_the_next_one_runs():
    *refusals, last = outcomes(RENDER, [*TEMPLATES, "{{ messages[0].content }}"])
    assert ["past its limits, 2 s for a chat, 1 GB" in each for each in refusals] == [True] * len(TEMPLATES)
    assert last == "Hello"


def test_a_torch_file_that_takes_memory_or_time_without_bounds_is_refused(tmp_path):
    doubled = b"a"
    for _ in range(40):
        doubled = Calls(encode, doubled, "hex")
    nested = ()
    for _ in range(60):
        nested = (nested, nested)
    bombs = [Calls(bytearray, 2 * 10**9), Calls(np.ndarray, (2 * 10**8,), "O"), Calls(torch.Tensor, 10**9)]
    bombs += [[Calls(bytearray, 10**8) for _ in range(20)], doubled, Calls(set, [nested])]
    paths = [tmp_path / f"{number}.pt" for number in range(len(bombs))]
    for path, bomb in zip(paths, bombs, strict=True):
        torch.save({"text": ["A cat."], "extra": bomb}, path)
    refusals = outcomes(LOAD, list(map(str, paths)))
    assert ["takes over 256 MB or 3 s" in each for each in refusals] == [True] * len(bombs), refusals


def test_a_process_that_dies_is_replaced():
    first = confined(os.getpid)
    with pytest.raises(ChildProcessError, match="status 3"):
        confined(os._exit, 3)
    assert confined(os.getpid) not in (first, os.getpid())
