"""Finds the tokenizer among a repo's files, and imports it by its format."""

import json
import re
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import listed
from lmkiln.sources.repos import Repo
from lmkiln.tokenizer.definition import (
    COMPANIONS,
    MERGES_FILE,
    TOKENIZER_FILE,
    Definition,
    named_file,
    read_json,
    with_companions,
)
from lmkiln.tokenizer.importers.json_files import (
    import_tokenizer_json,
    import_vocab_and_merges,
    load_tokenizer_json,
)
from lmkiln.tokenizer.importers.sentencepiece_model import NORMAL, import_model, parse_model
from lmkiln.tokenizer.importers.sidecars import Imported, Sidecars, read_sidecars
from lmkiln.tokenizer.importers.tiktoken_files import holds_ranks, import_pickle, import_rank_file

# The most telling first.
FILE_PATTERNS = (TOKENIZER_FILE, "tokenizer.model", "*.model", "vocab.json", "*.tiktoken", "tokenizer.pkl")
MODEL_FILES = ("tokenizer.model", "spiece.model")
# The steps with which other converters imitate SentencePiece. Any other shows that tokenizer.json means something else.
IMITATING_STEPS = {"Sequence", "Precompiled", "Replace", "Prepend", "Strip", "Metaspace", "WhitespaceSplit", "Split"}
LARGEST_FILE_BYTES = 2**28


def import_repo(repo: Repo, pattern: str | None = None) -> tuple[str, Imported]:
    """Also returns the name of the file that was read."""
    repo, named = with_companions(repo), named_file(repo)
    name = PurePosixPath(named.name if named else _choose_file(repo))
    models = MODEL_FILES if name.name == TOKENIZER_FILE and not named else ()
    wanted = {str(name.with_name(other)) for other in (name.name, *COMPANIONS, *models)}
    path = repo.fetch(sorted(wanted.intersection(repo.files))) / name
    if path.stat().st_size > LARGEST_FILE_BYTES:
        raise KilnError(f"{path} is over {LARGEST_FILE_BYTES // 2**20} MB, which no tokenizer is. Name another file.")
    sidecars = read_sidecars(path.parent)
    for model_path in filter(Path.is_file, map(path.with_name, models)):
        if imported := _import_original_model(model_path, path, sidecars):
            return str(name.with_name(model_path.name)), imported
    return str(name), _import_file(path, sidecars, pattern)


def _choose_file(repo: Repo) -> str:
    """Files at the top come before those in folders."""
    for names in ([name for name in repo.files if "/" not in name], repo.files):
        for pattern in FILE_PATTERNS:
            found = [name for name in names if fnmatch(PurePosixPath(name).name, pattern)]
            if len(found) > 1:
                raise KilnError(f"{repo.name} holds several tokenizers: {listed(found)}. Name the file of one.")
            if found:
                return found[0]
    raise KilnError(
        f"{repo.name} holds no tokenizer that lmkiln can import. It has {listed(repo.files)}. It needs "
        f"{TOKENIZER_FILE}, tokenizer.model, vocab.json with {MERGES_FILE}, a .tiktoken file or tokenizer.pkl."
    )


def _import_file(path: Path, sidecars: Sidecars, pattern: str | None) -> Imported:
    if path.suffix == ".tiktoken" or holds_ranks(path):
        return import_rank_file(path, sidecars, pattern)
    imported = _import_complete_file(path, sidecars)
    if pattern:
        imported.notes.append(f"{path.name} says how it splits text, so the pattern is not used.")
    return imported


def _import_complete_file(path: Path, sidecars: Sidecars) -> Imported:
    if path.suffix in (".pkl", ".pickle"):
        return import_pickle(path, sidecars)
    if path.name == MERGES_FILE:
        raise KilnError(f"{path} is only half a tokenizer. Name the vocab.json that goes with it, or their folder.")
    if path.suffix == ".json":
        is_vocab = all(isinstance(token_id, int) for token_id in read_json(path).values())
        return (import_vocab_and_merges if is_vocab else import_tokenizer_json)(path, sidecars)
    return import_model(parse_model(path.read_bytes(), path), sidecars)


def _import_original_model(model_path: Path, json_path: Path, sidecars: Sidecars) -> Imported | None:
    """A published tokenizer.json is often a faulty conversion of the SentencePiece model beside it."""
    published = Definition.of(load_tokenizer_json(json_path))
    steps = json.dumps([published.spec["normalizer"], published.spec["pre_tokenizer"]])
    if not IMITATING_STEPS.issuperset(re.findall(r'"type": "(\w+)"', steps)):
        return None
    proto = parse_model(model_path.read_bytes(), model_path)
    ids, added = published.ids, {token["content"]: token for token in published.added_tokens}
    is_renumbered = any(ids.get(each.piece) != index for index, each in enumerate(proto.pieces) if each.type == NORMAL)
    if is_renumbered or any(index >= len(proto.pieces) and token not in added for token, index in ids.items()):
        return None
    sidecars.tokens |= {content: token | sidecars.tokens.get(content, {}) for content, token in added.items()}
    sidecars.frame = published.frame()
    sidecars.prepend_scheme = next(iter(re.findall(r'"prepend_scheme": "(\w+)"', steps)), None)
    imported = import_model(proto, sidecars)
    imported.notes.append(f"{model_path.name} is the original, so {TOKENIZER_FILE} gave only its added tokens.")
    return imported
