"""tiktoken's rank files, which do not say how text is split, and nanochat's pickled Encoding, which is read as data."""

import base64
import io
import pickle
import pickletools
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import tiktoken
from pydantic import BaseModel, ConfigDict, TypeAdapter
from tokenizers import Regex
from tokenizers.normalizers import Replace

from lmkiln.runtime.errors import KilnError, did_you_mean
from lmkiln.tokenizer.byte_level import bpe_from_ranks, from_rust, split_step
from lmkiln.tokenizer.definition import TokenId
from lmkiln.tokenizer.importers.sidecars import Imported, Original, Sidecars
from lmkiln.tokenizer.special_tokens import add_tokens, set_frame

RANK_LINE = re.compile(rb"([A-Za-z0-9+/=]+)[ \t]+(\d{1,8})\s*")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _CLITIC = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERNS = {
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "cl100k": r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
    "o200k": rf"{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
# The files that OpenAI publishes, by name: the pattern, and the id of <|endoftext|>.
PUBLISHED = {
    "gpt2": ("gpt2", 50256),
    "r50k_base": ("gpt2", 50256),
    "p50k_base": ("gpt2", 50256),
    "cl100k_base": ("cl100k", 100257),
    "o200k_base": ("o200k", 199999),
}

START_TOKEN = "<|bos|>"
# No Encoding holds these. Nested, a few bytes of them take years to hash.
HASHED_CONTAINERS = {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "FROZENSET"}


def holds_ranks(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(RANK_LINE.fullmatch(file.readline(1000)))


def import_rank_file(path: Path, sidecars: Sidecars, pattern: str | None) -> Imported:
    ranks = _read_ranks(path)
    published_pattern, end_id = PUBLISHED.get(path.stem, (None, None))
    if not (pattern := pattern or published_pattern):
        raise KilnError(
            f"{path} holds ranks, but not the pattern that splits text before they apply. Give --pattern (in a recipe, "
            f"tokenizer.pattern): {', '.join(PATTERNS)} or a regular expression."
        )
    if pattern not in PATTERNS and re.fullmatch(r"[\w-]+", pattern):
        raise KilnError(f"There is no pattern named {pattern}. {did_you_mean(pattern, PATTERNS)}")
    if end_id and not sidecars.tokens and end_id not in ranks.values() and len(ranks) >= end_id - 1:
        sidecars.tokens["<|endoftext|>"] = {"content": "<|endoftext|>", "id": end_id}
    imported = import_ranks(path, ranks, PATTERNS.get(pattern, pattern))
    sidecars.apply_to(imported.definition)
    return imported


def import_ranks(path: Path, ranks: dict[bytes, int], pattern: str) -> Imported:
    if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
        raise KilnError(f"{path} has no token for the byte {missing[0]:#04x}, so it is incomplete. Download it again.")
    if len(set(ranks.values())) < len(ranks):
        raise KilnError(f"{path} gives two tokens the same rank. Each needs its own.")
    try:
        engine = tiktoken.Encoding(path.name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        after_a_dot = Replace(Regex(rf"\.(?:{from_rust(pattern)})"), "")
    except Exception as error:  # tokenizers raises nothing more specific.
        raise KilnError(f"The pattern for {path} is not a regular expression that can be used: {error}") from None
    if not after_a_dot.normalize_str("."):
        raise KilnError(f"The pattern for {path} matches empty text, which tiktoken cannot encode. Rewrite it.")
    definition = bpe_from_ranks(ranks)
    if pattern != PATTERNS["gpt2"]:
        steps = [
            split_step(from_rust(pattern), "Removed", invert=True),
            definition.spec["pre_tokenizer"] | {"use_regex": False},
        ]
        definition.spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    # tiktoken looks a whole word up before it merges. That matters only if some token cannot be reached by merging.
    model = definition.spec["model"]
    model["ignore_merges"] = len(model["merges"]) < sum(len(token) > 1 for token in ranks)
    return Imported(definition, Original("tiktoken", lambda texts: list(map(engine.encode_ordinary, texts))))


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Not with tiktoken's reader, which caches a file by its name and would miss a change."""
    ranks, token_id = {}, TypeAdapter(TokenId).validate_json
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token)] = token_id(rank)
        except ValueError:
            raise KilnError(f"{path}, line {number}: expected a token in base64 and its rank. Correct it.") from None
    return ranks


class _State(BaseModel):
    model_config = ConfigDict(strict=True)

    pat_str: str
    mergeable_ranks: dict[bytes, TokenId]
    special_tokens: dict[str, TokenId]


class _Encoding:
    """Stands in for tiktoken's class, and only keeps what it is given."""

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _AsksForCode(Exception):
    pass


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) != ("tiktoken.core", "Encoding"):
            raise _AsksForCode(f"it asks for {module}.{name}, which could run code")
        # A class of its own each time, since a pickle can also set a class's attributes.
        return type("Encoding", (_Encoding,), {})


def import_pickle(path: Path, sidecars: Sidecars) -> Imported:
    state = _read_state(path)
    imported = import_ranks(path, state.mergeable_ranks, state.pat_str)
    definition = imported.definition
    add_tokens(definition, [{"content": content, "id": token_id} for content, token_id in state.special_tokens.items()])
    if START_TOKEN in state.special_tokens:
        # The next document's start is all that tells nanochat's models where one ends.
        definition.config |= {"bos_token": START_TOKEN, "eos_token": START_TOKEN}
        set_frame(definition, [state.special_tokens[START_TOKEN]], [])
    sidecars.apply_to(definition)
    return imported


def _harmless_part(data: bytes) -> bytes:
    """Blanked from the first opcode that could exhaust the machine. The unpickler still names any code before it."""
    last = 0
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):
        for opcode, argument, position in pickletools.genops(data):
            last = position or 0
            # The unpickler fills a table as long as the highest index.
            if opcode.name in HASHED_CONTAINERS or (opcode.name.endswith("PUT") and int(str(argument)) > len(data)):
                break
        else:
            return data
    return data[:last].ljust(len(data), b"\0")


def _read_state(path: Path) -> _State:
    try:
        return _State.model_validate(_DataUnpickler(io.BytesIO(_harmless_part(path.read_bytes()))).load().state)
    except Exception as error:  # A damaged pickle can raise anything.
        reason = (
            error if isinstance(error, _AsksForCode) else "it is damaged, or holds no pattern, ranks and special tokens"
        )
        raise KilnError(
            f"{path} is refused: {reason}. Nothing in it was run. Only a pickled tiktoken Encoding can be imported."
        ) from None
