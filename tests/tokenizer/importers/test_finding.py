import json
import shutil

import pytest

from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import resolve_repo
from lmkiln.tokenizer.importers.finding import import_repo


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"weights.bin": "", "README.md": ""},
            "holds no tokenizer that lmkiln can import. It has README.md, weights.bin",
        ),
        ({"a.tiktoken": "", "b.tiktoken": ""}, "holds several tokenizers: a.tiktoken, b.tiktoken"),
        ({"vocab.json": '{"a": 0}'}, "Put its merges.txt beside it"),
        ({"vocab.json": '{"a</w>": 0}', "merges.txt": ""}, "not byte-level"),
        ({"tokenizer.json": '{"model": '}, "not valid JSON"),
        ({"tokenizer.json": '{"model": {}}'}, "is not a tokenizer.json"),
        ({"tokenizer.model": "version https://git-lfs.github.com/spec/v1\n"}, "Git LFS pointer"),
        ({"tokenizer.model": ""}, "not a SentencePiece model"),
    ],
)
def test_a_source_with_no_usable_tokenizer_says_what_it_holds(files, message, converted, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(KilnError, match=message):
        converted(tmp_path)


def test_ranks_are_known_by_their_content_whatever_the_name(ranks, write_ranks, tmp_path):
    write_ranks(tmp_path / "tokenizer.model", ranks)
    assert import_repo(resolve_repo(str(tmp_path)), "cl100k")[1].original.name == "tiktoken"


def test_the_model_beside_a_tokenizer_json_is_the_original_only_if_it_is_the_same(sentencepiece_folder, converted):
    source = sentencepiece_folder(model_type="bpe")
    path = source / "tokenizer.json"
    shutil.copy(converted(source) / "tokenizer.json", path)
    spec = json.loads(path.read_text())
    assert import_repo(resolve_repo(str(source)))[0] == "tokenizer.model"
    assert import_repo(resolve_repo(str(path)))[0] == "tokenizer.json"
    for change in (
        {"normalizer": {"type": "Lowercase"}},
        {"model": spec["model"] | {"vocab": {"<unk>": 0, "a": 1}, "merges": []}},
    ):
        path.write_text(json.dumps(spec | change))
        assert import_repo(resolve_repo(str(source)))[0] == "tokenizer.json"
