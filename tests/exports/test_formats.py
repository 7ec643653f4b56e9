import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import lmkiln
from lmkiln import KilnError
from lmkiln.models.architectures import config_values
from lmkiln.models.building import new_model
from lmkiln.models.lora import add_adapter, save_merged
from lmkiln.recipe.model import Lora

IDS = torch.arange(20)[None]


def logits(model):
    return model.eval()(IDS).logits.detach()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A base, and its fine-tune as a run with LoRA leaves it."""
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    model = new_model("llama", config_values("llama", 1, 32, {"hidden_size": 16}), 40)
    model.save_pretrained(folder / "base")
    adapted = add_adapter(model, Lora(rank=2), [], 0)
    for weight in (each for each in adapted.parameters() if each.requires_grad):
        torch.nn.init.normal_(weight, std=0.3)
    save_merged(adapted, str(folder / "base"), None, folder / "tuned")
    (folder / "tuned" / ".env").write_text("HF_TOKEN=secret")
    return folder


def test_an_export_is_the_model_alone(export, models, tmp_path):
    result = export("model", models / "tuned", "--out", "new/model")
    assert list(result["files"]) == ["config.json", "generation_config.json", "model.safetensors"]
    assert contents(tmp_path / "new/model") == {
        name: (models / "tuned" / name).read_bytes() for name in result["files"]
    }


def test_the_adapter_turns_its_base_into_the_model(models, tmp_path):
    lmkiln.export_model(models / "tuned", tmp_path / "out", "adapter")
    base, tuned = (AutoModelForCausalLM.from_pretrained(models / name) for name in ("base", "tuned"))
    assert not torch.allclose(logits(base), logits(tuned), atol=1e-3)
    assert torch.allclose(logits(PeftModel.from_pretrained(base, tmp_path / "out")), logits(tuned), atol=1e-5)


def test_no_file_is_replaced_unless_that_is_asked(models, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    lmkiln.export_model(models / "base", tmp_path)
    before = contents(tmp_path)
    lmkiln.export_model(models / "base", tmp_path)
    with pytest.raises(KilnError, match=r"model\.safetensors in .* would be lost"):
        lmkiln.export_model(models / "tuned", tmp_path)
    with pytest.raises(KilnError, match="files of another model"):
        lmkiln.export_model(models / "tuned", tmp_path, "adapter", overwrite=True)
    assert contents(tmp_path) == before
    lmkiln.export_model(models / "tuned", tmp_path, overwrite=True)
    assert contents(tmp_path)["model.safetensors"] == (models / "tuned/model.safetensors").read_bytes()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_failed_export_leaves_nothing(models, tmp_path, monkeypatch):
    def fill_the_disk(source, target):
        target.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", fill_the_disk)
    with pytest.raises(KilnError, match="No space left"):
        lmkiln.export_model(models / "base", tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "adapter"}, "not trained with model.lora"),
        ({"format": "transformer"}, "Did you mean transformers"),
        ({"quantize": "q8_0"}, "add --format gguf"),
    ],
)
def test_what_cannot_be_exported_is_refused(models, tmp_path, options, message):
    with pytest.raises(KilnError, match=message):
        lmkiln.export_model(models / "base", tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
