import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from lmkiln.cli.project import app
from lmkiln.models.architectures import config_values
from lmkiln.models.building import new_model
from lmkiln.recipe.helibrunna import import_helibrunna
from lmkiln.recipe.loading import load_recipe
from lmkiln.recipe.yaml_text import format_yaml
from lmkiln.runtime.errors import KilnError

JOB = """
training:
  model_name: folk tunes
  num_epochs: 3
  batch_size: 6
  gradient_accumulation_steps: 5
  lr: 3e-4
  lr_warmup_steps: "7%"
  lr_decay_until_steps: auto
  lr_decay_factor: 0.02
  weight_decay: 0.05
  enable_mixed_precision: true
  amp_precision: bfloat16
  weight_precision: float32
  torch_compile: false
  save_every_step: 70
  output_dir: runs/folk
  wandb_project: folk
dataset: {hugging_face_id: someone/tunes}
tokenizer: {type: bpe, vocab_size: 900, fill_token: "[PAD]"}
model: {type: mamba, d_model: 48, n_layers: 3, context_length: 320, tags: "music,folk"}
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("helibrunna")

    def write(*contents):
        paths = [folder / f"job{number}.yaml" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_text(content if isinstance(content, str) else format_yaml(content))
        return paths

    return write


def test_the_command_prints_a_recipe_that_loads_and_names_the_keys_that_it_left(files, tmp_path):
    result = CliRunner().invoke(app, ["import", *map(str, files(JOB))])
    (tmp_path / "recipe.yaml").write_text(result.stdout)
    recipe = load_recipe(tmp_path / "recipe.yaml")
    assert recipe.model_dump(exclude_unset=True) == {
        "name": "folk-tunes",
        "data": {"source": "hf://datasets/someone/tunes", "text": "text"},
        "tokenizer": {"kind": "bpe", "vocab_size": 900},
        "model": {"architecture": "mamba", "depth": 3, "config": {"hidden_size": 48}, "context_length": 320},
        "train": {"epochs": 3, "batch_size": 30, "optimizer": "adamw", "lr": 3e-4, "weight_decay": 0.05}
        | {"warmup": "7%", "schedule": "cosine", "final_lr_fraction": 0.02, "precision": "bf16"}
        | {"weight_precision": "fp32", "compile": False, "checkpoint_every": 70},
        "publish": {"tags": ["music", "folk"]},
    }
    named = [line.split()[3] for line in result.stderr.splitlines() if line.startswith("Not carried over")]
    assert named == ["training.output_dir", "training.wandb_project", "tokenizer.fill_token"]
    as_json = json.loads(CliRunner().invoke(app, ["import", *map(str, files(JOB)), "--json"]).stdout)
    assert list(as_json["not_carried"]) == named


def test_later_files_go_over_earlier_ones_key_by_key(files):
    later = {"training": {"lr": 0.5}, "model": {"n_layers": "${training.num_epochs}", "d_model": 16}}
    recipe = import_helibrunna(files(JOB, later)).recipe
    assert (recipe["train"]["lr"], recipe["train"]["weight_decay"]) == (0.5, 0.05)
    assert (recipe["model"]["depth"], recipe["model"]["config"]) == (3, {"hidden_size": 16})
    untyped = {"model": {"mlstm_block": {"mlstm": {"num_heads": 2}}}}
    assert import_helibrunna(files(JOB, untyped)).recipe["model"]["architecture"] == "xlstm"


@pytest.mark.parametrize(
    ("sizes", "architecture", "weight", "shape"),
    [
        ({"num_blocks": 3, "embedding_dim": 48, "mlstm_block": {"mlstm": {"num_heads": 2}}}, "xlstm", "igate", (2, 48)),
        ({"type": "mamba", "n_layers": 3, "d_model": 48, "d_state": 5}, "mamba", "A_log", (96, 5)),
        ({"type": "gpt2", "num_blocks": 3, "embedding_dim": 48, "decoder": {"num_heads": 2}}, "gpt2", "fc", (48, 192)),
        ({"type": "transformer", "n_layers": 3, "dim": 48, "n_heads": 2, "fc_scale": 3}, "gpt2", "fc", (48, 144)),
        (
            {"type": "pharia", "num_hidden_layers": 3, "hidden_size": 48, "intermediate_size": 70}
            | {"attention_bias": True, "mlp_bias": True, "attention_dropout": 0, "rope_theta": 500},
            "starcoder2",
            "fc",
            (70, 48),
        ),
        (
            {"type": "minillama", "n_layer": 3, "hidden_size": 48, "n_head": 2, "fc_scale": 3},
            "llama",
            "up_proj",
            (96, 48),
        ),
        (
            {"type": "llamathree", "n_layers": 3, "emb_dim": 48, "n_heads": 4, "n_kv_groups": 2, "rope_base": 500},
            "llama",
            "k_proj",
            (24, 48),
        ),
    ],
)
def test_each_model_type_builds_a_model_of_its_sizes(files, sizes, architecture, weight, shape):
    imported = import_helibrunna(files({"model": sizes}))
    section = imported.recipe["model"]
    assert (section["architecture"], imported.not_carried) == (architecture, {})
    assert "needs name and data.source" in imported.notes[0]
    model = new_model(architecture, config_values(architecture, section["depth"], 32, section["config"]), 20)
    shapes = [tensor.shape for name, tensor in model.named_parameters() if weight in name and tensor.ndim == 2]
    assert shapes == 3 * [torch.Size(shape)]


def test_slstm_blocks_choose_the_architecture_that_has_them(files):
    model = {"num_blocks": 5, "slstm_at": [0, 3], "slstm_block": {"slstm": {"num_heads": 2, "backend": "cuda"}}}
    imported = import_helibrunna(files({"model": model}))
    assert imported.recipe["model"]["architecture"] == "xlstm_slstm"
    assert imported.recipe["model"]["config"] == {"num_heads": 4, "slstm_num_heads": 2, "slstm_at": [0, 3]}
    assert list(imported.not_carried) == ["model.slstm_block.slstm.backend"]
    assert "lmkiln[xlstm]" in imported.notes[-1]


@pytest.mark.parametrize(
    ("settings", "left"),
    [
        ({"training": {"lr_decay_until_steps": 900}}, ["training.lr_decay_until_steps"]),
        ({"training": {"save_every_step": -1}}, ["training.save_every_step"]),
        ({"training": {"weight_precision": "float16"}}, ["training.weight_precision"]),
        ({"training": {"mixed_precision": "fp16", "amp_precision": "bfloat16"}}, ["training.amp_precision"]),
        ({"training": {"gradient_accumulation_steps": 2}}, ["training.gradient_accumulation_steps"]),
        ({"model": {"type": "mingru", "hidden_size": 8, "context_length": 9}}, ["model.type", "model.hidden_size"]),
        ({"model": {"type": "pharia", "attention_bias": True, "mlp_bias": False}}, ["model.mlp_bias"]),
    ],
)
def test_a_value_that_a_recipe_cannot_hold_is_named(files, settings, left):
    assert list(import_helibrunna(files(settings)).not_carried) == left


@given(
    section=st.sampled_from(["training", "model", "dataset", "tokenizer", "elsewhere"]),
    name=st.text("qxz_", min_size=1),
    value=st.none() | st.integers() | st.lists(st.booleans()),
)
def test_an_unknown_key_is_always_named_and_changes_nothing(files, section, name, value):
    plain, more = import_helibrunna(files(JOB)), import_helibrunna(files(JOB, {"model": {}, section: {name: value}}))
    assert more.recipe == plain.recipe
    assert set(more.not_carried) == {*plain.not_carried, f"{section}.{name}"}


def test_several_data_sets_and_a_pretrained_tokenizer_carry_over(files):
    job = {"dataset": {"hugging_face_ids": ["a/b", "c/d"]}, "tokenizer": {"type": "pretrained", "pretrained_id": "e/f"}}
    assert import_helibrunna(files(job)).recipe == {
        "data": {"source": ["hf://datasets/a/b", "hf://datasets/c/d"], "text": "text"},
        "tokenizer": {"kind": "pretrained", "source": "e/f"},
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("training: {batch_size: many}", "job0.yaml: training.batch_size is 'many', but should be a whole number"),
        ("tokenizer: {type: words}", "one of whitespace, bpe, pretrained"),
        ("training: {lr: -1}", "job0.yaml: train.lr"),
        ("- a list", "not one of Helibrunna's files"),
        ("name: mine\nmodel: {depth: 2}", "a recipe already"),
        ("training: [", "not valid YAML"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(files, content, message):
    with pytest.raises(KilnError, match=message):
        import_helibrunna(files(content))
