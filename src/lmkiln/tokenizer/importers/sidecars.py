"""What the files beside a tokenizer say about its added tokens, their roles, and how a document begins and ends."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.definition import (
    CHAT_TEMPLATE_FILE,
    CONFIG_FILE,
    JSON_SIDECARS,
    Definition,
    Json,
    TokenId,
    read_json,
)
from lmkiln.tokenizer.special_tokens import add_special_tokens, add_tokens, set_frame

ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
CARRIED_SETTINGS = ("chat_template", "model_max_length")
USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
# What these classes of transformers do when their config is silent.
CLASS_DEFAULTS = {
    "LlamaTokenizer": {"add_bos_token": True},
    "CodeLlamaTokenizer": {"add_bos_token": True},
    "GemmaTokenizer": {"add_bos_token": True},
    "T5Tokenizer": {"add_eos_token": True},
}

Encode = Callable[[list[str]], list[list[int]]]


class _Token(BaseModel):
    content: str
    special: bool | None = None
    lstrip: bool | None = None
    rstrip: bool | None = None
    single_word: bool | None = None
    normalized: bool | None = None


@dataclass
class Sidecars:
    settings: Json = field(default_factory=dict)
    model_config: Json = field(default_factory=dict)
    tokens: dict[str, Json] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    frame: tuple[list[int], list[int]] | None = None
    # Where a tokenizer.json beside a SentencePiece model puts the space that begins a text.
    prepend_scheme: str | None = None

    @property
    def tokenizer_class(self) -> str:
        return str(self.settings.get("tokenizer_class") or "").removesuffix("Fast")

    def apply_to(self, definition: Definition) -> None:
        add_tokens(definition, self.tokens.values())
        if self.frame:
            set_frame(definition, *self.frame)
        definition.config |= self._inferred_roles(definition) | definition.config | self.roles
        add_special_tokens(definition, [definition.config[role] for role in ROLES if role in definition.config])
        definition.config |= {key: self.settings[key] for key in CARRIED_SETTINGS if self.settings.get(key)}
        before, after = definition.frame()
        set_frame(definition, self._rule(definition, "bos_token", before), self._rule(definition, "eos_token", after))

    def _inferred_roles(self, definition: Definition) -> dict[str, str]:
        """From the model's config, else from what the tokenizer puts around a text, else by the usual spellings."""
        specials = definition.special_ids
        names = {token_id: content for content, token_id in specials.items()}
        before, after = definition.frame()
        usual = [specials[content] for content in USUAL_END_TOKENS if content in specials]
        candidates = {
            "bos_token": [*_listed(self.model_config.get("bos_token_id")), *before],
            "eos_token": [*_listed(self.model_config.get("eos_token_id")), *after, *usual],
            "unk_token": [definition.unknown_id],
        }
        known = {role: [names[each] for each in ids if each in names] for role, ids in candidates.items()}
        return {role: contents[0] for role, contents in known.items() if contents}

    def _rule(self, definition: Definition, role: str, present: list[int]) -> list[int]:
        key = f"add_{role}"
        wanted = self.settings.get(key)
        if wanted is None:
            wanted = bool(present) or CLASS_DEFAULTS.get(self.tokenizer_class, {}).get(key, False)
        if wanted and not present and role not in definition.config:
            raise KilnError(f"{CONFIG_FILE} asks for {key}, but names no {role}. Add it there.")
        if role not in definition.config:
            return present
        token_id = definition.special_ids[definition.config[role]]
        return (present or [token_id]) if wanted else [other for other in present if other != token_id]


def read_sidecars(folder: Path) -> Sidecars:
    settings, token_map, added, model_config = (
        read_json(folder / name) if (folder / name).is_file() else {} for name in JSON_SIDECARS
    )
    if (template := folder / CHAT_TEMPLATE_FILE).is_file():
        settings["chat_template"] = _read_template(template)
    sidecars = Sidecars(settings, model_config)
    try:
        _collect_tokens(sidecars, token_map, added)
    except ValidationError as error:
        fault = error.errors()[0]
        raise KilnError(
            f"The added or special tokens listed in {folder} have the entry {fault['input']!r}: {fault['msg']}. "
            "Correct it."
        ) from None
    return sidecars


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise KilnError(f"{path} is not text in UTF-8, at byte {error.start}. Save it as UTF-8.") from None


def _collect_tokens(sidecars: Sidecars, token_map: Json, added: Json) -> None:
    """Later entries go over earlier ones, in the order in which transformers reads them."""
    settings, tokens = sidecars.settings, sidecars.tokens
    for content, token_id in TypeAdapter(dict[str, TokenId]).validate_python(added).items():
        tokens[content] = {"content": content, "id": token_id, "special": False}
    decoder = TypeAdapter(dict[TokenId, _Token]).validate_python(settings.get("added_tokens_decoder") or {})
    for token_id, token in decoder.items():
        tokens[token.content] = {"id": token_id, "special": False} | token.model_dump(exclude_none=True)
    named = token_map | settings if decoder else settings | token_map
    specials = {role: _as_token(named[role]) for role in ROLES if named.get(role)}
    sidecars.roles = {role: token["content"] for role, token in specials.items()}
    extras = [*_listed(named.get("additional_special_tokens")), *_listed(named.get("extra_special_tokens"))]
    if settings.get("extra_ids"):
        # T5 numbers its sentinels downward from the last id.
        count = TypeAdapter(TokenId).validate_python(settings["extra_ids"])
        extras = [*(f"<extra_id_{number}>" for number in reversed(range(count))), *extras]
    for special in [*specials.values(), *map(_as_token, extras)]:
        tokens[special["content"]] = special | tokens.get(special["content"], {}) | {"special": True}


def _as_token(entry: Any) -> Json:
    token = _Token(content=entry) if isinstance(entry, str) else _Token.model_validate(entry)
    return token.model_dump(exclude_none=True)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else [] if value is None else [value]


@dataclass(frozen=True)
class Original:
    """The engine that the source was made for, and that the conversion must match."""

    name: str
    encode: Encode
    # Not the tokenizers library: its vocabulary was translated, and it knows nothing of added tokens.
    is_foreign: bool = True
    # A unigram model may split the same text in two ways at one score.
    is_tie: Callable[[list[int], list[int]], bool] = lambda expected, got: False
    # For the text after an added token, if that is not encoded like a whole one.
    encode_after_token: Encode | None = None


@dataclass(frozen=True)
class Imported:
    definition: Definition
    original: Original
    notes: list[str] = field(default_factory=list)
