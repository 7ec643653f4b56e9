import json
import re
from pathlib import Path

import pyarrow as pa
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from typer.testing import CliRunner

from lmkiln.cli.export import app
from lmkiln.data.templates import PromptFormat
from lmkiln.tokenizer.special_tokens import set_chat_template
from lmkiln.tokenizer.training import train


@pytest.fixture(scope="session")
def reference():
    tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    return tokenizer


@pytest.fixture
def export(tmp_path, monkeypatch, tmp_path_factory):
    """Runs `lmkiln export` in tmp_path. All tests share a store, and so import GPT-2 once."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LMKILN_STORE", str(tmp_path_factory.getbasetemp() / "exports-store"))

    def run(*words):
        result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
        return json.loads(result.stdout) | {"stderr": result.stderr}

    return run


@pytest.fixture(scope="session")
def text():
    """Long enough for a small tokenizer, with the numbers and blank lines on which splitting rules differ."""
    years = "".join(f"In {year} it's (about) {year % 7 * 111}.\n\n\nSo: " for year in range(1900, 2000))
    return (Path(__file__).parents[2] / "LICENSE").read_text() + years


@pytest.fixture(scope="session")
def trained_tokenizer(text):
    """Gives a new definition, as a run would train it."""

    def make(kind="bpe", special_tokens=(), chat_template=None):
        specials = [*special_tokens, *re.findall(r"<\|\w+\|>", chat_template or "")]
        definition, _ = train(kind, [pa.array([text], pa.large_string())], 600, specials)
        set_chat_template(definition, chat_template)
        return definition

    return make


@pytest.fixture
def save_model(tmp_path_factory, trained_tokenizer):
    """Writes a small model as a run leaves it. Its weights are large, so that every setting shows in the loss."""

    def save(architecture="qwen3", config=None, definition=None, prompt_format=None, dtype="float32", **saving):
        import torch

        from lmkiln.models.architectures import config_values
        from lmkiln.models.building import new_model
        from lmkiln.models.export import exported_config

        folder, definition = tmp_path_factory.mktemp("model"), definition or trained_tokenizer()
        torch.manual_seed(0)
        values = config_values(architecture, 2, 512, {"hidden_size": 64, "num_attention_heads": 2} | (config or {}))
        model = new_model(architecture, values, definition.vocab_size + 3)
        with torch.no_grad():
            for weight in model.parameters():
                weight.add_(torch.randn_like(weight) * 0.2)
        model.to(getattr(torch, dtype)).save_pretrained(folder, **saving)
        saved = json.loads((folder / "config.json").read_bytes())
        (folder / "config.json").write_text(json.dumps(exported_config(saved, {}, dtype)))
        definition.write(folder)
        (prompt_format or PromptFormat()).save(folder)
        return folder

    return save
