"""Reads a GGUF back, with the gguf package and with transformers. test_runtimes.py runs it."""

import json
import subprocess
import sys
from dataclasses import fields

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

import lmkiln
from lmkiln import KilnError
from lmkiln.data.templates import PromptFormat
from lmkiln.exports.gguf_architectures import ARCHITECTURES, network_of
from lmkiln.recipe.model import CHATML
from lmkiln.tokenizer.byte_level import split_step

IDS = torch.arange(100)[None]
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
YARN = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4, "original_max_position_embeddings": 256}


def written(folder, out, quantize="f32"):
    lmkiln.export_model(folder, out, "gguf", quantize)
    return gguf.GGUFReader(out / f"model-{quantize}.gguf")


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


@pytest.mark.parametrize(
    ("architecture", "config"),
    [("llama", GROUPED), ("qwen2", GROUPED), ("gpt2", {"n_inner": 256, "n_positions": 1024})],
)
def test_transformers_reads_the_same_model_back(architecture, config, save_model, tmp_path):
    folder = save_model(architecture, config | {"tie_word_embeddings": True}, max_shard_size="100KB")
    written(folder, tmp_path)
    original = AutoModelForCausalLM.from_pretrained(folder)
    read = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model-f32.gguf")
    assert torch.allclose(read(IDS).logits, original(IDS).logits, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("quantize", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_weights_have_the_bytes_that_the_gguf_package_gives(dtype, quantize, save_model, tmp_path, monkeypatch):
    monkeypatch.setattr("lmkiln.exports.gguf_file.CHUNK_VALUES", 5000)
    folder = save_model(dtype=dtype)
    weights = load_file(folder / "model.safetensors")
    # Zeros, halves that must round away from zero, and values too small for f16's normal range.
    weights["model.embed_tokens.weight"][:3] = torch.stack(
        [torch.zeros(64), torch.tensor([127, *np.arange(-15.5, 15)] * 2), torch.linspace(-7e-5, 7e-5, 64)]
    )
    save_file(weights, folder / "model.safetensors")
    tensor = next(each for each in written(folder, tmp_path, quantize).tensors if each.name == "token_embd.weight")
    expected = gguf.quantize(weights["model.embed_tokens.weight"].float().numpy(), tensor.tensor_type)
    assert (tensor.tensor_type.name.lower(), tensor.data.tobytes()) == (quantize, expected.tobytes())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_keys_that_a_config_leaves_out_mean_what_they_do_in_transformers(architecture):
    kind = CONFIG_MAPPING[architecture]
    sizes = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "n_embd",
        "n_layer",
        "n_head",
    )
    bare = {field.name: field.default for field in fields(kind) if field.name in sizes} | {"model_type": architecture}
    ours, theirs = network_of(bare, None), network_of(kind().to_dict(), None)
    assert (ours.settings, ours.is_tied) == (theirs.settings, theirs.is_tied)


def test_a_chat_model_gets_its_template_stop_tokens_and_sampling(save_model, trained_tokenizer, tmp_path):
    definition = trained_tokenizer(chat_template=CHATML)
    folder = save_model(definition=definition, prompt_format=PromptFormat(is_chat=True, system="Be brief."))
    change_json(folder / "generation_config.json", temperature=0.25, top_k=7, top_p=0.5, do_sample=True)
    file, modelfile = written(folder, tmp_path), (tmp_path / "Modelfile").read_text()
    assert file.fields["tokenizer.chat_template"].contents() == CHATML
    assert file.fields["tokenizer.ggml.eot_token_id"].contents() == definition.special_ids["<|im_end|>"]
    assert "{{ else }}<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{{ end }}" in modelfile
    parameters = [line.removeprefix("PARAMETER ") for line in modelfile.splitlines() if line.startswith("PARAMETER")]
    stops = ['stop "<|im_end|>"', 'stop "<|endoftext|>"']
    assert parameters == [*stops, "temperature 0.25", "top_k 7", "top_p 0.5", "repeat_penalty 1.0"]


@pytest.mark.parametrize(
    ("architecture", "changes", "reason"),
    [
        ("qwen3", {"hidden_act": "relu2"}, "hidden_act is relu2"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding windows"),
        ("qwen2", {"layer_types": None, "use_sliding_window": True}, "sliding windows"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"rope_parameters": YARN}, "yarn"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("gemma3_text", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by"),
        ("llama", {"model_type": "mamba"}, "its architecture is mamba"),
        ("llama", {"num_hidden_layers": 3}, "lacks some of the weights"),
        ("llama", {"num_hidden_layers": 1}, "no place for its weight model.layers.1"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(architecture, changes, reason, save_model, tmp_path):
    change_json((folder := save_model(architecture)) / "config.json", **changes)
    with pytest.raises(KilnError, match=reason):
        written(folder, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("whitespace", {}, "whole words"),
        ("unigram", {}, "unigram"),
        ("bpe", {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ("bpe", {"pre_tokenizer": split_step(r"\p{N}{1,2}|\D+", "Isolated")}, "splits text by"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(kind, changes, reason, save_model, trained_tokenizer, tmp_path):
    (definition := trained_tokenizer(kind)).spec |= changes
    with pytest.raises(KilnError, match=reason):
        written(save_model(definition=definition), tmp_path)


def test_a_chat_template_that_ollama_cannot_follow_is_refused(save_model, trained_tokenizer, tmp_path):
    numbered = trained_tokenizer(
        chat_template=CHATML.replace("{{ '<|im_start|>' +", "{{ loop.index }}{{ '<|im_start|>' +")
    )
    numbered.config["chat_template"] = numbered.config["chat_template"].replace(
        "prompt %}", "prompt %}{{ messages | length + 1 }}"
    )
    with pytest.raises(KilnError, match="depends on the length of the chat"):
        written(save_model(definition=numbered, prompt_format=PromptFormat(is_chat=True)), tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_beyond_f16_or_cut_short_are_refused(dtype, save_model, tmp_path):
    weights = load_file(path := save_model(dtype=dtype) / "model.safetensors")
    weights["lm_head.weight"][5, 5] = -1e5
    save_file(weights, path)
    with pytest.raises(KilnError, match="too large for f16"):
        written(path.parent, tmp_path, "f16")
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(KilnError, match="cannot be read"):
        written(path.parent, tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_command_needs_neither_torch_nor_transformers(save_model, tmp_path):
    command = [sys.executable, "-X", "importtime", "-c", "from lmkiln.cli.app import main; main()", "export", "model"]
    done = subprocess.run(
        [*command, save_model(), "--out", tmp_path, "--format", "gguf"], capture_output=True, text=True
    )
    assert "model-f16.gguf" in done.stdout
    assert not {"torch", "transformers"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
