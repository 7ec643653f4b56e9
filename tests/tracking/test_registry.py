"""The store and MLflow share a model's weights, and each outlives the other."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import yaml
from tokenizers import Tokenizer, models
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from lmkiln.store.opening import open_store
from lmkiln.tracking.registry import MODEL, add_version, model_folder, remove_version


@pytest.fixture
def exported(name):
    def build(out):
        GPT2LMHeadModel(GPT2Config(vocab_size=2000, n_embd=32, n_layer=1, n_head=1)).save_pretrained(out)
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, []))).save_pretrained(out)
        (out / "adapter").mkdir()
        (out / "adapter/adapter_model.safetensors").write_bytes(b"small")
        return {}

    return open_store().find_or_build("export", name, {}, build)


@pytest.fixture
def register(client, name, exported, tmp_path):
    run = client.create_run(client.create_experiment(name, tmp_path.as_uri()))
    return lambda: add_version(client, name, run, {MODEL: exported}, {})


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_weights_are_stored_once_and_neither_side_needs_the_other(client, exported, register):
    first, second, written = register(), register(), contents(exported.path)
    folder = model_folder(client, first)
    assert (folder / "model.safetensors").samefile(exported.path / "model.safetensors")
    assert yaml.safe_load((folder.parent / "MLmodel").read_text())["model_size_bytes"] > sum(map(len, written.values()))

    shutil.rmtree(folder)
    assert contents(model_folder(client, first)) == written
    remove_version(client, first)
    assert open_store().find("export", exported.key).checksum == exported.checksum
    open_store().remove("export", exported.key)
    assert contents(model_folder(client, second)) == written


def test_weights_are_copied_to_another_file_system(client, exported, register, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    folder = model_folder(client, register())
    assert contents(folder) == contents(exported.path)
    assert not (folder / "model.safetensors").samefile(exported.path / "model.safetensors")
