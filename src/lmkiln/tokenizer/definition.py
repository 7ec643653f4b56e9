"""A tokenizer as its two files hold it: tokenizer.json, and tokenizer_config.json with the special tokens' roles."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from tokenizers import Tokenizer

from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import Repo

TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
# The one class name under which every release of transformers loads tokenizer.json as it stands.
PLAIN_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}

Json = dict[str, Any]
MOST_TOKENS = 2**24
TokenId = Annotated[int, Field(ge=0, lt=MOST_TOKENS)]

MERGES_FILE = "merges.txt"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
JSON_SIDECARS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")
COMPANIONS = (MERGES_FILE, CHAT_TEMPLATE_FILE, *JSON_SIDECARS)


@dataclass
class Definition:
    spec: Json
    config: Json = field(default_factory=dict)

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Definition":
        # Either would change a document's ids in silence.
        return cls(json.loads(tokenizer.to_str()) | {"truncation": None, "padding": None})

    @classmethod
    def read(cls, folder: Path) -> "Definition":
        return cls(read_json(folder / TOKENIZER_FILE), read_json(folder / CONFIG_FILE))

    def write(self, folder: Path) -> None:
        spec = self.spec | {"model": _with_portable_merges(self.spec["model"])}
        (folder / TOKENIZER_FILE).write_bytes(json.dumps(spec, ensure_ascii=False, separators=(",", ":")).encode())
        config = json.dumps(self.config | PLAIN_CONFIG, ensure_ascii=False, indent=2, sort_keys=True)
        (folder / CONFIG_FILE).write_bytes(f"{config}\n".encode())

    def build(self) -> Tokenizer:
        """The reference encoder, to which a spelled special token is text."""
        tokenizer = Tokenizer.from_str(json.dumps(self.spec))
        tokenizer.encode_special_tokens = True
        return tokenizer

    @property
    def added_tokens(self) -> list[Json]:
        return self.spec["added_tokens"]

    @property
    def special_ids(self) -> dict[str, int]:
        return {token["content"]: token["id"] for token in self.added_tokens if token["special"]}

    @property
    def model_ids(self) -> dict[str, int]:
        vocab = self.spec["model"]["vocab"]
        return vocab if isinstance(vocab, dict) else {piece: index for index, (piece, _) in enumerate(vocab)}

    @property
    def ids(self) -> dict[str, int]:
        return self.model_ids | {token["content"]: token["id"] for token in self.added_tokens}

    @property
    def vocab_size(self) -> int:
        return max(self.ids.values()) + 1

    @property
    def unknown_id(self) -> int | None:
        model = self.spec["model"]
        return self.model_ids.get(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the post-processor puts before and after a text."""
        model = {"type": "WordLevel", "vocab": {"text": 0}, "unk_token": "text"}
        bare = Tokenizer.from_str(json.dumps({"model": model, "post_processor": self.spec["post_processor"]}))
        framed = bare.encode("text")
        place = framed.special_tokens_mask.index(0)
        return framed.ids[:place], framed.ids[place + 1 :]


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise KilnError(f"{path} is not valid JSON: {error}. Repair it, or download it again.") from None
    if not isinstance(content, dict):
        raise KilnError(f"{path} should hold a JSON object, but holds a {type(content).__name__}.")
    return content


def _with_portable_merges(model: Json) -> Json:
    """Before 0.20, tokenizers reads a merge only as "left right". That form has no room for a space or "#version"."""
    if not (merges := model.get("merges")) or isinstance(merges[0], str):
        return model
    lines = [f"{left} {right}" for left, right in merges]
    is_portable = all(line.count(" ") == 1 and not line.startswith("#version") for line in lines)
    return model | {"merges": lines} if is_portable else model


def named_file(repo: Repo) -> Path | None:
    """The file, if the source is one rather than a folder or a Hub repo."""
    path = Path(repo.name).expanduser()
    return path if not repo.commit and path.is_file() else None


def with_companions(repo: Repo) -> Repo:
    """A single file is read together with those beside it, so they belong in its checksum."""
    if not (path := named_file(repo)):
        return repo
    return replace(repo, files=sorted({path.name, *(name for name in COMPANIONS if path.with_name(name).is_file())}))
