"""Adds tokens to a definition, and sets which of them open and end a document."""

from collections.abc import Iterable

from lmkiln.recipe.model import CHATML
from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.definition import Definition, Json

END_TOKEN = "<|endoftext|>"
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


def add_tokens(definition: Definition, tokens: Iterable[Json]) -> None:
    """Each has its `content`, and may have flags and an `id`. Without one it keeps its own, or takes the next."""
    ids = definition.ids
    owners = {token_id: content for content, token_id in ids.items()}
    next_id = max(owners) + 1
    added = {token["content"]: token for token in definition.added_tokens}
    for token in sorted(tokens, key=lambda token: token.get("id", float("inf"))):
        content = token["content"]
        token_id = token.get("id", ids.get(content, next_id))
        if ids.setdefault(content, token_id) != token_id:
            raise KilnError(f"{content!r} is given id {token_id}, but already has id {ids[content]}. Correct one.")
        if owners.setdefault(token_id, content) != content:
            raise KilnError(f"{content!r} is given id {token_id}, which {owners[token_id]!r} has. Correct one.")
        flags = {flag: bool(token[flag]) for flag in FLAGS if flag in token}
        added[content] = added.get(content, {"id": token_id, "content": content, **FLAGS}) | flags
        next_id = max(next_id, token_id + 1)
    definition.spec["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    if len(owners) < next_id:
        _pin_added_ids(definition)


def add_special_tokens(definition: Definition, contents: Iterable[str]) -> None:
    add_tokens(definition, [{"content": content, "special": True} for content in contents])


def prepare_for_training(definition: Definition, special_tokens: list[str]) -> list[str]:
    """Add the recipe's special tokens, and an end token if there is none. Returns notes for the report."""
    added = {token["content"] for token in definition.added_tokens}
    if ordinary := [token for token in special_tokens if token not in added and token in definition.model_ids]:
        raise KilnError(
            f"tokenizer.special_tokens has {ordinary[0]!r}, which is an ordinary token of this tokenizer, so any "
            f"document could produce it. Remove it, or spell it like <|{ordinary[0]}|>."
        )
    notes = []
    if "eos_token" not in definition.config:
        definition.config["eos_token"] = END_TOKEN
        notes.append(f"The tokenizer names no end token, so {END_TOKEN} ends each document.")
    add_special_tokens(definition, [definition.config["eos_token"], *special_tokens])
    return notes


def set_chat_template(definition: Definition, template: str | None) -> None:
    if template == "chatml":
        # Nothing is put before a rendered chat, so the template must write the start token that a model expects.
        template = "{{ bos_token }}" * bool(definition.frame()[0]) + CHATML
    if template:
        definition.config["chat_template"] = template


def set_frame(definition: Definition, before: list[int], after: list[int]) -> None:
    """Make tokenizer.json itself put these ids around a text."""
    if definition.frame() == (before, after):
        return
    names = {token_id: content for content, token_id in definition.ids.items() if token_id in before + after}

    def framed(sequence: str, type_id: int) -> list[Json]:
        specials = [{"SpecialToken": {"id": names[token_id], "type_id": type_id}} for token_id in before + after]
        return [*specials[: len(before)], {"Sequence": {"id": sequence, "type_id": type_id}}, *specials[len(before) :]]

    definition.spec["post_processor"] = {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {name: {"id": name, "ids": [token_id], "tokens": [name]} for token_id, name in names.items()},
    }


def _pin_added_ids(definition: Definition) -> None:
    """On loading, tokenizers closes gaps by renumbering the added tokens, unless the model itself lists them."""
    if isinstance(definition.spec["model"]["vocab"], dict):
        definition.spec["model"]["vocab"] = definition.ids
