import sys

import numpy as np
import pyarrow as pa
import pytest
from gigatoken import pretokenizer
from tokenizers import Regex, normalizers

from lmkiln.tokenizer import encoder, fast_engine
from lmkiln.tokenizer import fast_engine as sweep
from lmkiln.tokenizer.definition import Definition
from lmkiln.tokenizer.ragged import string_buffers

CODE_POINTS = np.setdiff1d(np.arange(128, sys.maxunicode + 1), np.arange(0xD800, 0xE000))


@pytest.mark.long
def test_a_sweep_of_all_unicode_finds_exactly_the_characters_that_the_engines_class_differently():
    everything = "".join(map(chr, CODE_POINTS.tolist()))
    classed_differently = set()
    for neighbour, outside in (("a", r"\P{L}+"), ("1", r"\P{N}+"), ("!", r"[\s\p{L}\p{N}]+")):
        by_reference = set(normalizers.Replace(Regex(outside), "").normalize_str(everything))
        by_fast = {each for each in everything if len(next(pretokenizer(f"{neighbour}{each}".encode()))) > 1}
        classed_differently |= by_reference ^ by_fast
    swept = sweep.Sweep()
    found = np.concatenate([part[swept.differing(part)] for part in np.array_split(CODE_POINTS, 20)])
    assert set(map(chr, found.tolist())) == classed_differently


def test_an_engine_that_changes_its_tables_is_noticed(monkeypatch, trained, reload, ids_of):
    real = fast_engine.FastEngine.encode_bytes

    def taking_e_acute_for_a_symbol(self, data, offsets):
        return real(self, np.frombuffer(data.tobytes().replace("é".encode(), "×".encode()), np.uint8), offsets)

    monkeypatch.setattr(fast_engine.FastEngine, "encode_bytes", taking_e_acute_for_a_symbol)
    fresh = sweep.Sweep()
    monkeypatch.setattr(encoder, "shared_sweep", lambda: fresh)
    texts = ["plain", "语 ü", "", "ü café's", "é"]
    assert fresh.doubtful_rows(*string_buffers(pa.array(texts))).tolist() == [3, 4]
    ids, _ = encoder.Encoder(Definition.read(trained["bpe"])).encode(pa.array(texts))
    assert ids.tolist() == [token for row in ids_of(reload(trained["bpe"]), texts) for token in row]
