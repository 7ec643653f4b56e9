"""The gate's rules on real text. The models count byte trigrams, so that a night takes a moment."""

import base64
import codecs
import json
import math
import random
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest

from benchmarks.nights import GARBAGE
from lmkiln.data.documents import in_split, read_documents
from lmkiln.data.fingerprints import Fingerprint
from lmkiln.data.holdout import HeldOut
from lmkiln.data.preprocessing import prepare_documents
from lmkiln.data.rereading import Corpus
from lmkiln.evaluation.data_record import DataRecord
from lmkiln.evaluation.gate import Entrant, hold_against, hold_against_start
from lmkiln.evaluation.screening import Screening
from lmkiln.recipe.data import Origin
from lmkiln.recipe.loading import load_recipe
from lmkiln.sources.resolving import resolve_source


@dataclass
class Trigrams:
    counts: Counter
    handicap: float = 1

    @classmethod
    def of(cls, text):
        data = text.encode()
        return cls(Counter(data[at : at + length] for length in range(4) for at in range(len(data))))

    def bits(self, samples, corpus, device):
        return [
            np.array([self._bits(text.encode()) for text in rows["text"].to_pylist()] if rows else [])
            for rows in samples
        ]

    def _bits(self, data):
        bits = 0
        for at in range(len(data)):
            chance = 1 / 256
            for start in range(at, max(at - 3, -1), -1):
                chance = (self.counts[data[start : at + 1]] + 9 * chance) / (self.counts[data[start:at]] + 9)
            bits -= math.log2(chance)
        return self.handicap * bits


class Night:
    def __init__(self, folder, files, version, handicap=1, recipe="the same"):
        for name, texts in files.items():
            is_table = name.endswith(".jsonl")
            (folder / name).write_text("".join(json.dumps({"text": t}) + "\n" for t in texts) if is_table else texts)
        spec = load_recipe([], {"name": "x", "data.source": str(folder), "data.holdout.fraction": 0.1})
        source = resolve_source(spec.data.part(Origin))
        held_out = HeldOut(prepare_documents(source, None, spec.data, None), None)
        self.corpus = Corpus(held_out, [source], spec.data)
        trained = (batch["text"].filter(in_split(batch, "train")) for batch in read_documents(held_out.documents))
        model = replace(Trigrams.of("".join(text for some in trained for text in some.to_pylist())), handicap=handicap)
        record = DataRecord.of(self.corpus, held_out.sample(held_out.fingerprints["train"]), Fingerprint(), recipe)
        self.entrant = Entrant(version, model, record)

    def against(self, champion):
        finding = hold_against(self.entrant, champion.entrant, self.corpus, 0.02, "cpu")
        self.entrant = replace(self.entrant, baselines=finding.baselines)
        return finding

    def held_by(self, champion):
        return Screening(self.corpus, champion.entrant.record).reason_to_hold(champion.entrant.model, "cpu")


@pytest.fixture
def night(tmp_path_factory):
    versions = iter(range(1, 99))
    return lambda files, **options: Night(tmp_path_factory.mktemp("texts"), files, next(versions), **options)


@pytest.fixture(scope="module")
def texts(shared_data):
    """Of about 600 bytes each."""
    book = (shared_data / "books/Bram Stoker/Dracula.md").read_text()
    found = [paragraph for paragraph in book.split("\n\n") if 300 < len(paragraph) < 1200]
    return random.Random(0).sample(found, len(found))


@pytest.fixture(scope="module")
def news(shared_data):
    return lambda language: next((shared_data / "multilingual/ntrex").glob(f"*{language}*")).read_text()


@pytest.mark.parametrize("garbage", GARBAGE)
def test_a_night_of_garbage_is_held_with_its_file_named_or_does_not_win(night, texts, garbage):
    champion = night({"a.jsonl": texts[:200]})
    polluted = night({"a.jsonl": texts[:200], "new.txt": GARBAGE[garbage](random.Random(0), texts[:200], 40_000)})
    if garbage == "one text, many times":
        assert not polluted.against(champion).wins
    else:
        assert polluted.held_by(champion).endswith(": new.txt.")


@pytest.mark.parametrize("garbage", ["base64", "cookie banners", "a server's log", "shuffled words"])
def test_a_little_junk_is_not_held_and_never_wins_even_with_a_better_score(night, texts, garbage):
    champion = night({"a.jsonl": texts[:200]})
    lines = GARBAGE[garbage](random.Random(0), texts[:200], 8000)
    polluted = night({"a.jsonl": texts[:200], "new.txt": lines}, handicap=0.9)
    assert polluted.held_by(champion) is None
    assert not (finding := polluted.against(champion)).wins
    assert ": new.txt." in finding.reason


def test_a_gain_on_junk_does_not_count_beside_good_text(night, texts):
    champion = night({"a.jsonl": texts[:200]})
    noise = base64.encodebytes(random.Random(0).randbytes(30_000)).decode()
    mixed = night({"a.jsonl": texts[:300], "new.txt": noise}, handicap=1.015)
    assert not mixed.against(champion).wins


def test_junk_that_was_promoted_by_hand_does_not_defend_the_champion_once_it_is_deleted(night, texts):
    polluted = night(
        {"a.jsonl": texts[:200], "new.txt": base64.encodebytes(random.Random(0).randbytes(60_000)).decode()}
    )
    assert night({"a.jsonl": texts[:200]}).against(polluted).wins


def test_text_that_is_overwritten_is_held_or_loses_on_the_champions_own_holdout(night, texts, news):
    errors = "503 Service Unavailable\n" * 400
    champion = night({"a.jsonl": texts[:50], "novel.txt": "\n\n".join(texts[50:200])})
    assert "Changed or gone: novel.txt." in night({"a.jsonl": texts[:50], "novel.txt": errors}).held_by(champion)

    champion = night({"a.jsonl": texts[:150], "b.txt": news("deu")[:60_000]})
    smaller = night({"a.jsonl": texts[:250]})
    assert smaller.held_by(champion) is None
    assert "on its own held-out text" in smaller.against(champion).reason


@pytest.mark.parametrize("ending", ["", "\n"])
def test_more_text_wins_also_when_it_is_exported_again(night, texts, ending):
    champion, grown = night({"a.jsonl": texts[:300]}), night({"a.jsonl": [text + ending for text in texts[:450]]})
    assert grown.held_by(champion) is None
    assert grown.against(champion).wins


def test_a_new_export_alone_does_not_win(night, texts):
    champion = night({"a.jsonl": texts[:300]})
    assert not night({"a.jsonl": [text + "\n" for text in texts[:400]]}, handicap=1.03).against(champion).wins


@pytest.mark.parametrize("language", ["deu", "rus", "zho", "hin", "tha", "kor"])
def test_a_little_of_another_language_wins_and_much_is_held(night, texts, news, language):
    champion, lines = night({"a.jsonl": texts}), news(language).splitlines()
    some = night({"a.jsonl": texts, "b.jsonl": lines[:80]})
    assert some.held_by(champion) is None
    assert some.against(champion).wins
    assert "far harder" in night({"a.jsonl": texts, "b.jsonl": lines[:900]}).held_by(champion)


def test_small_losses_do_not_add_up_unless_the_recipe_changes(night, texts):
    def drifting(step, **options):
        ciphers = {
            f"{n}.jsonl": [codecs.encode(text, "rot13") for text in texts[-30 * n - 31 : -30 * n - 1]]
            for n in range(step)
        }
        return night({"a.jsonl": texts[:400], **ciphers}, **options)

    champion = first = drifting(0)
    rows = first.entrant.record.sample
    for step in range(1, 6):
        candidate = drifting(step)
        model = candidate.entrant.model
        # Each is 0.9% worse on the real text than the one before.
        model.handicap = (
            1.009**step * first.entrant.model.bits([rows], *"--")[0].sum() / model.bits([rows], *"--")[0].sum()
        )
        if not (finding := candidate.against(champion)).wins:
            break
        champion = candidate
    assert (champion.entrant.version, finding.reason[:56]) == (
        3,
        "Worse than version 1 on its own held-out text by 2.7%, w",
    )
    assert drifting(3, handicap=model.handicap, recipe="another").against(champion).wins


def test_a_first_version_must_beat_the_model_that_it_started_from():
    assert hold_against_start(2.38, 1.34, 4).reason == "No better than its base: 2.3800 bits per byte against 1.3400."
    found = [
        hold_against_start(*scores).wins for scores in [(2.38, 1.34, 4), (1.3, 1.34, 4), (3, None, 4), (5, None, 4)]
    ]
    assert found == [False, True, True, False]
