"""What a schedule meets, through the real flow: bad nights, an upgrade, lost files and a spoiled fine-tune."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from mlflow.utils.file_utils import local_file_uri_to_path

import lmkiln
from benchmarks import nights
from lmkiln.evaluation import stage
from lmkiln.runtime.errors import KilnError
from lmkiln.store.opening import open_store
from lmkiln.tracking.client import connection

pytestmark = pytest.mark.long
COUNTING = {
    "tokenizer.vocab_size": 300,
    "model": {"depth": 1, "context_length": 32, "config": {"hidden_size": 32, "num_attention_heads": 2}},
    "train": {"steps": 30, "batch_size": 8},
}


@pytest.fixture(scope="module", autouse=True)
def home(home_with_server):
    return home_with_server


def counting(folder, name):
    (folder / "sums.jsonl").write_text(
        "".join(json.dumps({"text": f"{n} and 1 are {n + 1}"}) + "\n" for n in range(400))
    )
    return COUNTING | {"name": name, "data.source": folder}


def folder_of(name, version):
    with connection() as client:
        return Path(local_file_uri_to_path(client.get_model_version(name, str(version)).source))


def test_of_some_nights_on_real_text_only_the_good_ones_are_promoted(shared_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kinds = ["first", "base64", "no change", "overwritten by errors", "shuffled words", "new export"]
    found = list(nights.simulate(shared_data / "books", kinds, seed=0, first_bytes=100_000))
    assert [night.outcome for night in found] == ["promoted", "held", "unchanged", "held", "held", "promoted"]
    assert found[1].verdict.endswith("is noise: garbage.txt.")
    assert found[-1].is_truly_better


def test_data_that_returns_is_judged_again_and_an_upgrade_lets_the_night_run(tmp_path, monkeypatch):
    recipe = counting(tmp_path, "returning")
    first = lmkiln.retrain([], recipe)
    (tmp_path / "banners.jsonl").write_text("".join(f'{{"text": "Site {n} uses cookies."}}\n' for n in range(900)))
    held, meant = lmkiln.retrain([], recipe), lmkiln.train([], recipe)
    assert (held["outcome"], held["champion_version"], meant["outcome"]) == ("held", 1, "rejected")
    assert "banners.jsonl" in held["verdict"]
    lmkiln.promote("returning", 2)
    assert lmkiln.retrain([], recipe)["outcome"] == "unchanged"

    (tmp_path / "banners.jsonl").unlink()
    assert "has shrunk" in lmkiln.retrain([], recipe)["verdict"]
    again = lmkiln.train([], recipe)
    assert (again["mlflow_run_id"], again["model_version"]) == (first["mlflow_run_id"], 3)
    assert "than version 2" in again["verdict"]
    assert lmkiln.retrain([], recipe)["outcome"] == "unchanged"

    monkeypatch.setattr(stage, "evaluated", replace(stage.evaluated, version=99))
    assert lmkiln.retrain([], recipe)["outcome"] != "unchanged"


def test_a_champions_lost_files_come_back_from_the_store_or_the_night_fails(tmp_path):
    recipe = counting(tmp_path, "losing")
    first = lmkiln.retrain([], recipe)
    samples = lmkiln.generate("losing@champion", seed=0)
    assert lmkiln.retrain([], recipe | {"train.lr": 1e-7})["outcome"] == "rejected"
    shutil.rmtree(folder := folder_of("losing", 1))
    assert lmkiln.retrain([], recipe)["outcome"] == "unchanged"
    assert {path.name for path in folder.iterdir()} >= {"MLmodel", "model", "data", "lmkiln"}

    (folder / "model/model.safetensors").unlink()
    (folder / "model/model.safetensors").write_bytes(b"cut short")
    assert lmkiln.generate("losing@champion", seed=0) == samples

    (folder / "model/model.safetensors").unlink()
    open_store().remove("export", Path(first["model_dir"]).parent.name)
    with pytest.raises(KilnError, match="lost files of losing version 1, in its folder model, and the store no longer"):
        lmkiln.retrain([], recipe)


def test_a_first_fine_tune_that_is_worse_than_its_base_is_rejected(tmp_path):
    base = lmkiln.train([], recipe := counting(tmp_path, "base"))
    tuned = {"name": "tuned", "data.source": tmp_path, "model.pretrained": base["model_dir"], "train.steps": 4}
    spoiled = lmkiln.retrain([], tuned | {"train.lr": 3.0, "model.context_length": recipe["model"]["context_length"]})
    assert (spoiled["outcome"], spoiled["champion_version"]) == ("rejected", None)
    assert spoiled["metrics"]["base_bits_per_byte"] == pytest.approx(base["metrics"]["holdout_bits_per_byte"], rel=1e-4)
    assert spoiled["verdict"].startswith("No better than its base: ")
