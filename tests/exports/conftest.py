import json

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from typer.testing import CliRunner

from lmkiln.cli.export import app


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
