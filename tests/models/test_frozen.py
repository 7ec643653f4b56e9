"""A model that is kept in 16 bits or in 4 computes what transformers' own copy in fp32 does."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lmkiln.models import frozen
from lmkiln.models.architectures import config_values
from lmkiln.models.building import fit_vocabulary, load_as_stored, load_model, new_model
from lmkiln.models.devices import CPU
from lmkiln.models.lora import add_adapter, save_merged
from lmkiln.recipe.model import Lora

IDS = torch.arange(3, 43)[None]
SIZES = {"hidden_size": 48, "num_attention_heads": 2}


@pytest.fixture
def stored(tmp_path):
    def save(architecture, dtype=torch.bfloat16, **config):
        torch.manual_seed(0)
        model = new_model(architecture, config_values(architecture, 2, 64, SIZES | config), 50)
        with torch.no_grad():
            for weight in model.parameters():
                weight.add_(torch.randn_like(weight) * 0.1)
        model.to(dtype).save_pretrained(tmp_path / "base")
        return tmp_path / "base"

    return save


def in_fp32(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def held_bytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize(
    ("architecture", "dtype", "stays_narrow"),
    [
        ("llama", torch.bfloat16, True),
        ("gpt_neox", torch.float16, True),
        ("gemma3_text", torch.bfloat16, True),
        ("mixtral", torch.bfloat16, True),
        ("gpt2", torch.bfloat16, False),
        ("mamba", torch.bfloat16, False),
    ],
)
def test_it_gives_the_logits_of_fp32_in_the_memory_of_its_files(stored, monkeypatch, architecture, dtype, stays_narrow):
    monkeypatch.setattr(frozen, "FEWEST_ROWS", 20)
    monkeypatch.setitem(frozen.WIDENED_AT_ONCE, "cpu", 1)
    model, wide = load_model(folder := stored(architecture, dtype)), in_fp32(folder)
    torch.testing.assert_close(model(IDS).logits, wide(IDS).logits, atol=2e-5, rtol=1e-5)
    assert (held_bytes(model) < 0.55 * held_bytes(wide)) == stays_narrow


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_the_few_weights_that_a_checkpoint_has_in_fp32_are_not_rounded(stored, architecture):
    tensors = load_file(path := stored(architecture) / "model.safetensors")
    wide = {name: each.float() + 1e-4 for name, each in tensors.items() if "norm" in name or "moe.gate" in name}
    save_file({name: each.clone() for name, each in (tensors | wide).items()}, path)
    exact = in_fp32(path.parent).state_dict()
    assert all(torch.equal(each.float(), exact[name]) for name, each in load_model(path.parent).state_dict().items())


@pytest.mark.parametrize("quantized", [False, True])
def test_the_backward_pass_keeps_no_widened_matrix(stored, quantized):
    model, kept = load_model(stored("llama")), []
    if quantized:
        frozen.quantize_nf4(model, CPU)
    add_adapter(model, Lora(rank=2), [], dropout=0)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        model(IDS[:, :2]).logits.sum().backward()
    assert 0 < max(each.numel() for each in kept if each.dtype == torch.float32) < 48 * 48


@pytest.mark.parametrize(
    ("architecture", "tied"), [("llama", True), ("gemma3_text", True), ("mixtral", False), ("gpt2", False)]
)
def test_merging_a_tensor_at_a_time_gives_what_peft_merges_in_fp32(stored, tmp_path, architecture, tied):
    from peft import PeftModel

    model = load_as_stored(folder := stored(architecture, tie_word_embeddings=tied))
    fit_vocabulary(model, 52)
    start = model.get_output_embeddings().weight.clone()
    adapted = add_adapter(model, Lora(rank=2), [7, 50, 51], dropout=0)
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.add_(torch.randn_like(weight) * 0.1)
    save_merged(adapted, "base", None, tmp_path / "merged")

    wide = in_fp32(folder)
    wide.resize_token_embeddings(52, mean_resizing=False)
    wanted = PeftModel.from_pretrained(wide, tmp_path / "merged/adapter").merge_and_unload().bfloat16().state_dict()
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype=torch.bfloat16)
    assert not torch.equal(merged.get_output_embeddings().weight, start)
    torch.testing.assert_close(merged.state_dict(), wanted, atol=0, rtol=0)


def test_nf4_takes_under_half_and_gives_the_logits_of_transformers_own(stored):
    from transformers import BitsAndBytesConfig

    folder = stored("llama", hidden_size=128)
    frozen.quantize_nf4(model := load_model(folder), CPU)
    assert held_bytes(model) < (folder / "model.safetensors").stat().st_size / 3
    assert frozen.weight_count(model) == in_fp32(folder).num_parameters()
    packing = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=packing).train()
    torch.testing.assert_close(model(IDS).logits, theirs(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.long
def test_importing_bitsandbytes_does_not_reach_for_the_hubs_kernels():
    code = "import sys; from lmkiln.models.frozen import import_bitsandbytes as load; load(); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "bitsandbytes" in imported and "kernels" not in imported
