import base64
import io
import json
import pydoc_data.topics
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest
import sentencepiece
from hypothesis import strategies as st
from tokenizers import Tokenizer

from lmkiln.sources.repos import resolve_repo
from lmkiln.tokenizer.byte_level import BYTE_CHARACTERS
from lmkiln.tokenizer.converting import convert
from lmkiln.tokenizer.training import train


@pytest.fixture(scope="session")
def prose():
    """Some 200 kB of English and code that every Python has."""
    return [text for _, text in sorted(pydoc_data.topics.topics.items())][:30]


@pytest.fixture(scope="session")
def multilingual_lines(shared_data):
    folder = shared_data / "multilingual"
    with zipfile.ZipFile(folder / "udhr2.zip") as archive:
        files = [archive.read(name) for name in archive.namelist() if name.endswith(".txt")]
    files += [path.read_bytes() for path in sorted(folder.glob("*/*"))]
    return [line for content in files for line in content.decode().split("\n")]


@pytest.fixture(scope="session")
def trained(tmp_path_factory, prose):
    """A folder for each kind, with <|start|> as a special token."""
    folders = {}
    for kind in ("bpe", "unigram", "whitespace"):
        folders[kind] = tmp_path_factory.mktemp(kind)
        train(kind, [pa.array(prose)], 1500, ["<|start|>"])[0].write(folders[kind])
    return folders


@pytest.fixture(scope="session")
def ranks(trained):
    vocab = json.loads((trained["bpe"] / "tokenizer.json").read_text())["model"]["vocab"]
    return {bytes(map(BYTE_CHARACTERS.index, token)): rank for token, rank in vocab.items()}


@pytest.fixture(scope="session")
def write_ranks():
    def write(path, ranks):
        path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()))
        return path

    return write


@pytest.fixture(scope="session")
def sentencepiece_folder(tmp_path_factory, prose):
    def make(**options):
        folder, model = tmp_path_factory.mktemp("sentencepiece"), io.BytesIO()
        lines = (line for text in prose[:12] for line in text.splitlines())
        settings = {"vocab_size": 600, "normalization_rule_name": "identity", "minloglevel": 2, "num_threads": 1}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, **settings | options)
        (folder / "tokenizer.model").write_bytes(model.getvalue())
        return folder

    return make


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """Converts a source, and returns the folder."""

    def run(source, **options):
        out = tmp_path_factory.mktemp("converted")
        convert(resolve_repo(str(source)), out, **options)
        return out

    return run


@pytest.fixture(scope="session")
def reload():
    """The tokenizers library alone, with spelled special tokens as text."""

    def load(folder):
        tokenizer = Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
        tokenizer.encode_special_tokens = True
        return tokenizer

    return load


@pytest.fixture(scope="session")
def ids_of():
    def encode(tokenizer, texts):
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    return encode


@pytest.fixture(scope="session")
def gpt2(converted):
    return converted("openai-community/gpt2", training_tokens=["<|start|>"])


@pytest.fixture(scope="session")
def texts():
    """Lists of random Unicode, rich in what tokenizers treat apart."""
    awkward = [
        *(" ", "  ", "\n", "\r\n", "\t", "▁", "\x01", "\x80", "\x81", "\U000f0000", "\u0301", "\u0345", "\u200d"),
        *("\uff21", "\u1112\u1161", "I\u0307", "\U000105d2\u0307", "\u088f", "…", "'s", "12345", "the", "ab", "cd"),
        *("<s>", "</s>", "<unk>", "<0x41>", "[CLS]", "<sep>", "<|endoftext|>", "<|start|>", "<|bos|>"),
    ]
    parts = st.one_of(st.sampled_from(awkward), st.text(max_size=3), st.characters(max_codepoint=0x3100))
    return st.lists(st.lists(parts, max_size=8).map("".join), max_size=12)
