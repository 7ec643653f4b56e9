"""SentencePiece's tokenizer.model, BPE or unigram."""

import base64
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers.normalizers import NFC

from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.byte_level import any_character, cut_spellings, literal, longest_of, split_step
from lmkiln.tokenizer.definition import Definition, Json
from lmkiln.tokenizer.importers.sidecars import Imported, Original, Sidecars
from lmkiln.tokenizer.special_tokens import add_special_tokens

SPACE = "▁"
FIRST_PLACEHOLDER = 0xF0000
MOST_OWN_SEQUENCES = 1000

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
UNIGRAM, BPE = 1, 2
# Far below any way of spelling a piece out.
NEVER = -10_000.0


def normalizer_of(proto: Any, user_symbols: list[str]) -> Json:
    spec = proto.normalizer_spec
    space = SPACE if spec.escape_whitespaces else " "
    table, mapping = {}, []
    if spec.precompiled_charsmap:
        table = dict(sentencepiece.SentencePieceNormalizer(model_proto=proto.SerializeToString()).decompile())
        mapping = _mapping_steps(table, spec.precompiled_charsmap, user_symbols)
    is_suffix = spec.add_dummy_prefix and proto.trainer_spec.treat_whitespace_as_suffix
    dummy = [_replace_matches(r"(?m:.)\K\z", " ") if is_suffix else _prepend(" ")] if spec.add_dummy_prefix else []
    collapse = _replace_matches(r"\A +(?=[^ ])|(?<= ) +", "")
    trailing = rf"[ {space}]+\z"
    if not spec.remove_extra_whitespaces:
        steps = [*dummy, *mapping]
    elif is_suffix:
        # Only a text of nothing but spaces goes without its dummy space.
        spaces = {" ", *(key for key, value in table.items() if value == " " and key not in user_symbols)}
        blank = _replace_matches(rf"\A{any_character(spaces)}+\z", "")
        steps = [blank, *dummy, *mapping, collapse, _replace_matches(trailing, " ")]
    else:
        steps = [*mapping, collapse, _replace_matches(trailing, ""), *dummy]
    return {"type": "Sequence", "normalizers": [*steps, _replace(" ", space)]}


def _mapping_steps(table: dict[str, str], compiled: bytes, user_symbols: list[str]) -> list[Json]:
    sequences = [key for key in table if len(key) > 1]
    followers = any_character({character for key in sequences for character in key[1:]} or "\u0301")
    # A control character ends a grapheme and stops NFC. The text's own copies of `escape` are hidden like any unit.
    escape, *tags = [control for control in map(chr, range(0x80, 0xA0)) if control not in table][:3]
    fence, gap = (escape + tag for tag in tags)
    placeholders = {escape: escape + chr(FIRST_PLACEHOLDER)}
    # A map with only a few sequences is somebody's own, and has nothing to do with NFC.
    composes = len(sequences) > MOST_OWN_SEQUENCES
    exceptions = _exceptions(table, user_symbols, composes)
    for value in sorted(exceptions):
        if _mapped_one_by_one(value, table, composes) != value or len(value) > 1:
            placeholders[value] = escape + chr(FIRST_PLACEHOLDER + len(placeholders))
    symbols = longest_of([placeholders[escape], *user_symbols])
    entries = [f"(?=(?m:.){followers}){longest_of(sequences)}"] if sequences else []
    plain_run = rf"(?:(?!{symbols})[\n -~](?!{followers}))+"
    return [
        _replace(escape, placeholders[escape]),
        _replace_matches(rf"(?:{'|'.join([symbols, *entries, plain_run, '(?m:.)'])})\K", fence),
        _prepend(fence),
        *(
            _replace_matches(f"(?<={literal(fence)}){longest_of(keys)}(?={literal(fence)})", placeholders.get(to, to))
            for to, keys in sorted(exceptions.items())
        ),
        _replace_matches(f"(?<!{literal(fence)})(?={followers})", gap),
        {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(compiled).decode()},
        _replace(gap, ""),
        *([{"type": "NFC"}] if composes else []),
        _replace(fence, ""),
        *(_replace(placeholder, value) for value, placeholder in reversed(placeholders.items())),
    ]


def _exceptions(table: dict[str, str], user_symbols: list[str], composes: bool) -> dict[str, list[str]]:
    """By their right result, the units that mapping one character at a time gets wrong. User symbols never change."""
    exceptions = defaultdict(list)
    for key, value in (table | {symbol: symbol for symbol in user_symbols}).items():
        if _mapped_one_by_one(key, table, composes) != value:
            exceptions[value].append(key)
    return exceptions


def _mapped_one_by_one(text: str, table: dict[str, str], composes: bool) -> str:
    mapped = "".join([table.get(character, character) for character in text])
    return NFC().normalize_str(mapped) if composes else mapped


def _prepend(text: str) -> Json:
    return {"type": "Prepend", "prepend": text}


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _replace_matches(pattern: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": new}


def parse_model(content: bytes, path: Path) -> Any:
    try:
        proto = ModelProto.FromString(content)
        sentencepiece.SentencePieceProcessor().load_from_serialized_proto(content)
    except (DecodeError, RuntimeError, ValueError):
        raise KilnError(
            f"{path} is not a SentencePiece model, nor any other tokenizer that lmkiln knows. If it is cut short or "
            "a Git LFS pointer, download it again."
        ) from None
    if proto.trainer_spec.model_type not in (UNIGRAM, BPE):
        raise KilnError(f"{path} is a SentencePiece word or character model. Only BPE and unigram can be imported.")
    return proto


def import_model(proto: Any, sidecars: Sidecars) -> Imported:
    notes = _follow_sidecars(proto, sidecars)
    if scheme := _prepend_scheme(proto, sidecars):
        proto.normalizer_spec.add_dummy_prefix = False
    engine = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    definition = define_model(proto)
    original = Original("sentencepiece", engine.encode, is_tie=partial(_is_tie, proto))
    if scheme:
        _prepend_as_transformers_does(definition, scheme)
        later = engine.encode if scheme == "first" else None
        original = replace(original, encode=partial(_encode_after_space, engine), encode_after_token=later)
    roles = {"bos_token": engine.bos_id(), "eos_token": engine.eos_id(), "pad_token": engine.pad_id()}
    definition.config |= {role: engine.id_to_piece(token_id) for role, token_id in roles.items() if token_id >= 0}
    sidecars.apply_to(definition)
    return Imported(definition, original, notes)


def define_model(proto: Any) -> Definition:
    """transformers converts the vocabulary and the merges rightly, but not the normalizer or the reserved pieces."""
    from transformers.convert_slow_tokenizer import SpmConverter

    is_unigram = proto.trainer_spec.model_type == UNIGRAM
    vocab: Any = [(piece.piece, _score(piece)) for piece in proto.pieces]
    if not is_unigram:
        vocab = {piece: index for index, (piece, _) in enumerate(vocab)}
    definition = Definition.of(SpmConverter.build_tokenizer_from_spm_proto(proto, vocab))
    symbols = _pieces(proto, USER_DEFINED)
    definition.spec |= {"normalizer": None, "pre_tokenizer": None}
    if is_unigram:
        cut_spellings(definition, _cuts_in_reserved_pieces(proto))
    elif symbols:
        _keep_symbols_whole(definition, proto)
    definition.spec["normalizer"] = normalizer_of(proto, symbols)
    if proto.trainer_spec.treat_whitespace_as_suffix and proto.normalizer_spec.add_dummy_prefix:
        definition.spec["decoder"]["decoders"][-1] = {"type": "Replace", "pattern": {"Regex": r" \z"}, "content": ""}
    add_special_tokens(definition, _pieces(proto, UNKNOWN, CONTROL))
    return definition


def _follow_sidecars(proto: Any, sidecars: Sidecars) -> list[str]:
    """Change the model itself where the files beside it say so, so that the original engine follows them too."""
    if sidecars.settings.get("do_lower_case"):
        raise KilnError(
            "tokenizer_config.json asks for do_lower_case, which is not converted. Import a tokenizer.json."
        )
    if sidecars.settings.get("add_prefix_space") is False:
        proto.normalizer_spec.add_dummy_prefix = False
    ids = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    made_special = []
    for content, token in list(sidecars.tokens.items()):
        # Matched after normalizing, a token would only be found with the dummy space before it.
        token["normalized"] = False
        index = ids[content] if content in ids else token.get("id", len(ids))
        if index >= len(ids) or (piece := proto.pieces[index]).type not in (CONTROL, USER_DEFINED, UNUSED):
            continue
        piece.piece = content
        if piece.type == USER_DEFINED and token["special"]:
            piece.type = CONTROL
            made_special.append(content)
        elif piece.type == USER_DEFINED:
            del sidecars.tokens[content]
    note = f"Declared special beside the model, so text that spells them stays text: {', '.join(made_special[:5])}"
    return [note + (", and others." if len(made_special) > 5 else ".")] if made_special else []


def _prepend_scheme(proto: Any, sidecars: Sidecars) -> str | None:
    """SentencePiece puts a space before every text, which in tokenizer.json means after every special token too.

    A chat template is written for the rule that its own tokenizer has in transformers, so that one goes first.
    """
    spec = proto.normalizer_spec
    if not spec.add_dummy_prefix or spec.remove_extra_whitespaces or proto.trainer_spec.treat_whitespace_as_suffix:
        return None
    if sidecars.settings.get("legacy") is False or sidecars.prepend_scheme == "first":
        return "first"
    return "always" if sidecars.prepend_scheme == "always" and sidecars.settings.get("chat_template") else None


def _prepend_as_transformers_does(definition: Definition, scheme: str) -> None:
    """Never before a space, and with `first` only at the very start."""
    step = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    later = definition.spec["pre_tokenizer"]
    definition.spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [step, later]} if later else step
    definition.spec["decoder"]["decoders"].append({"type": "Strip", "content": " ", "start": 1, "stop": 0})


def _encode_after_space(engine: Any, texts: list[str]) -> list[list[int]]:
    return engine.encode([text if engine.normalize(text)[:1] in ("", SPACE) else f" {text}" for text in texts])


def _pieces(proto: Any, *kinds: int) -> list[str]:
    return [piece.piece for piece in proto.pieces if piece.type in kinds]


def _score(piece: Any) -> float:
    """SentencePiece's unigram search favours a user's symbol by its length, and never takes a reserved piece."""
    if piece.type == USER_DEFINED:
        return 0.1 * (len(piece.piece.encode()) - 1)
    return piece.score if piece.type == NORMAL else NEVER


def _cuts_in_reserved_pieces(proto: Any) -> dict[str, int]:
    """An unknown character scores below every piece, so a low score does not stop a reserved piece that holds one."""
    usable = set(_pieces(proto, NORMAL, USER_DEFINED))
    joined = {pair for piece in usable for pair in pairwise(piece)}

    def harm(pair: tuple[str, str]) -> tuple[bool, bool]:
        # Neighbouring unknown characters share one token, unless they fall back to bytes.
        return usable.isdisjoint(pair) and not proto.trainer_spec.byte_fallback, pair in joined

    reserved = [piece.piece for piece in proto.pieces if piece.piece not in usable and len(piece.piece) > 1]
    harms = {piece: list(map(harm, pairwise(piece))) for piece in reserved if not usable.issuperset(piece)}
    return {piece: costs.index(min(costs)) + 1 for piece, costs in harms.items()}


def _keep_symbols_whole(definition: Definition, proto: Any) -> None:
    """A symbol is split off and looked up whole. So is the text between two, which must not pass for another piece."""
    merging = Definition(definition.spec | {"model": definition.spec["model"] | {"ignore_merges": False}})
    bare = merging.build()
    others = [piece.piece for piece in proto.pieces if piece.type != USER_DEFINED]
    places = {piece: found.offsets[0][1] for piece, found in zip(others, bare.encode_batch(others), strict=True)}
    definition.spec["pre_tokenizer"] = split_step(longest_of(_pieces(proto, USER_DEFINED)), "Isolated")
    cut_spellings(definition, {piece: place for piece, place in places.items() if place < len(piece)}, anchored=True)


def _is_tie(proto: Any, expected: list[int], got: list[int]) -> bool:
    """SentencePiece sums scores in float32 and tokenizers in float64, so they break near ties differently."""
    if proto.trainer_spec.model_type != UNIGRAM or max(expected + got) >= len(proto.pieces):
        return False
    old, new = ([proto.pieces[token_id] for token_id in ids] for ids in (expected, got))
    if "".join(piece.piece for piece in old) != "".join(piece.piece for piece in new):
        return False
    surplus = Counter(expected)
    surplus.subtract(got)
    difference = sum(count * _score(proto.pieces[token_id]) for token_id, count in surplus.items())
    unknown_score = min(piece.score for piece in proto.pieces) - 10
    total = sum(_score(piece) if _score(piece) > NEVER else unknown_score for piece in old)
    # Each addition is rounded to half a unit in the last place of the running sum.
    return abs(difference) <= abs(total) * float(np.finfo(np.float32).eps) * sum(map(abs, surplus.values()))
