import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lmkiln.evaluation.generation import TextGenerator
from lmkiln.models.architectures import config_values
from lmkiln.models.building import load_model, new_model
from lmkiln.models.export import exported_model
from lmkiln.pipeline.graph import corpus_of
from lmkiln.pipeline.preparation import tokenize
from lmkiln.recipe.loading import load_recipe
from lmkiln.sources.repos import resolve_repo
from lmkiln.store.artifact import Artifact

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
GROUPED = SIZES | {"num_key_value_heads": 2}
LINEAR = {"rope_type": "linear", "factor": 2.0}
OLDER_LINEAR = LINEAR | {"type": "linear"}
IDS = torch.arange(40)[None]


@pytest.fixture(scope="module")
def prepared():
    spec = load_recipe("demo", {"prompt": None})
    _, documents, tokenizer = corpus_of(spec)
    return spec, tokenizer, tokenize.run(documents, tokenizer, spec.data, spec.prompt)


@pytest.fixture
def vocab_size(prepared):
    return prepared[2].counts["vocab_size"]


@pytest.fixture
def export(prepared, tmp_path):
    def make(model, base=None, **saving):
        spec, tokenizer, tokens = prepared
        model.save_pretrained(tmp_path / "trained", **saving)
        weights = Artifact("train", "", str(tmp_path), tmp_path / "trained", {"plan": {"context_length": 64}})
        return exported_model(weights, tokenizer, tokens, spec.sampling, base and resolve_repo(str(base))).path

    return make


@pytest.fixture
def base(tmp_path, prepared, vocab_size):
    """In bf16 but for one weight, with its settings as transformers 4 wrote them."""
    folder, ends = tmp_path / "base", [7, prepared[2].counts["end_id"]]
    new_model("llama", GROUPED, vocab_size).bfloat16().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"].float()}, folder / "model.safetensors")
    ids = {"bos_token_id": 5, "eos_token_id": ends, "pad_token_id": 6}
    own = {"rope_theta": 100000, "rope_scaling": LINEAR, "attention_dropout": 0.1, "torch_dtype": "bfloat16"}
    config = GROUPED | ids | own | {"model_type": "llama", "vocab_size": vocab_size, "is_llama_config": True}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(ids | {"min_p": 0.05, "max_new_tokens": 3}))
    return folder


def settings(folder, name="config.json"):
    return json.loads((folder / name).read_bytes())


def dtypes(folder):
    return {name: each.dtype for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def test_an_export_keeps_the_settings_of_its_base(export, base, prepared):
    folder = export(load_model(base), base)
    assert settings(base).items() <= settings(folder).items()
    wanted = settings(base, "generation_config.json") | {"max_new_tokens": prepared[0].sampling.max_new_tokens}
    assert wanted.items() <= settings(folder, "generation_config.json").items()
    assert torch.equal(load_model(folder)(IDS).logits, load_model(base)(IDS).logits)


def test_what_training_changed_and_what_stays_behind_is_not_taken_from_the_base(export, base, prepared, vocab_size):
    left = {"auto_map": {"AutoModel": "own.Model"}, "_name_or_path": "/home/me/base"}
    (base / "config.json").write_text(json.dumps(settings(base) | left | {"eos_token_id": 7}))
    (model := load_model(base)).resize_token_embeddings(vocab_size + 2, mean_resizing=False)
    config = settings(export(model, base))
    assert (config["vocab_size"], config["eos_token_id"]) == (vocab_size + 2, prepared[2].counts["end_id"])
    assert not left.keys() & config.keys()


def test_a_text_part_keeps_the_settings_of_that_part(export, base):
    model, text = load_model(base), settings(base)
    whole = {"model_type": "llava", "bos_token_id": text.pop("bos_token_id"), "text_config": text, "vision_config": {}}
    (base / "config.json").write_text(json.dumps(whole))
    config = settings(export(model, base))
    assert (text | {"bos_token_id": 5}).items() <= config.items() and "vision_config" not in config


@pytest.mark.parametrize("form", ["safetensors", "bin"])
def test_each_weight_has_the_type_that_it_has_in_the_base(export, base, form, tmp_path):
    model, wanted = load_model(base).float(), dtypes(base)
    if form == "bin":
        torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
        (base / "model.safetensors").unlink()
    folder = export(model, base, max_shard_size="40KB")
    assert dtypes(folder) == wanted and set(dtypes(tmp_path / "trained").values()) == {torch.float32}
    size = sum(each.nbytes for path in folder.glob("*.safetensors") for each in load_file(path).values())
    assert settings(folder, "model.safetensors.index.json")["metadata"]["total_size"] == size
    assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16
    # Most CPUs have no units for bf16, and it would round a score.
    assert TextGenerator.load(folder, "cpu").model(IDS).logits.dtype == torch.float32


@pytest.mark.parametrize(
    ("architecture", "values", "older"),
    [
        ("qwen3", GROUPED | {"rope_parameters": {"rope_theta": 5e4}}, {"rope_theta": 5e4}),
        (
            "llama",
            GROUPED | {"rope_parameters": LINEAR | {"rope_theta": 5e4}},
            {"rope_theta": 5e4, "rope_scaling": OLDER_LINEAR},
        ),
        (
            "gpt_neox",
            SIZES | {"rope_parameters": {"rope_theta": 5e4, "partial_rotary_factor": 0.5}},
            {"rotary_emb_base": 5e4, "rotary_pct": 0.5},
        ),
        (
            "gemma3_text",
            GROUPED
            | {"head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}
            | {
                "rope_parameters": {
                    "full_attention": LINEAR | {"rope_theta": 5e4},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
                }
            },
            {"rope_theta": 5e4, "rope_local_base_freq": 300.0, "rope_scaling": OLDER_LINEAR},
        ),
    ],
)
def test_a_new_model_is_the_same_to_a_reader_of_the_older_keys(
    export, vocab_size, tmp_path, architecture, values, older
):
    model = new_model(architecture, json.loads(json.dumps(values)) | {"initializer_range": 0.5}, vocab_size).eval()
    folder = export(model)
    assert older.items() <= settings(folder).items()
    copy = shutil.copytree(folder, tmp_path / "older")
    without = {key: value for key, value in settings(folder).items() if key != "rope_parameters"}
    (copy / "config.json").write_text(json.dumps(without))
    for each in (folder, copy):
        assert torch.equal(load_model(each)(IDS).logits, model(IDS).logits)


def test_mamba_2_has_no_infinity_that_only_transformers_5_reads(export, vocab_size):
    folder = export(new_model("mamba2", config_values("mamba2", 1, 64, {"hidden_size": 64}), vocab_size))
    assert "__float__" not in (folder / "config.json").read_text()
    assert list(AutoConfig.from_pretrained(folder).time_step_limit) == [0, float("inf")]


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_every_file_follows_the_umask(export, vocab_size, umask):
    before = os.umask(umask)
    try:
        folder = export(new_model("llama", GROUPED, vocab_size))
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o666 & ~umask}


@pytest.mark.parametrize("architecture", ["qwen2", "phi3"])
def test_auto_tokenizer_gives_our_ids_without_an_auto_map(export, vocab_size, architecture):
    folder = export(new_model(architecture, GROUPED, vocab_size))
    loaded, ours = AutoTokenizer.from_pretrained(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = "A sharp photo of 1234 e\u0301"
    assert (loaded.encode(text), len(loaded)) == (ours.encode(text).ids, AutoConfig.from_pretrained(folder).vocab_size)
    assert "auto_map" not in settings(folder, "tokenizer_config.json")
