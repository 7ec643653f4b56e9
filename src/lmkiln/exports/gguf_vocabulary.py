"""A tokenizer.json in llama.cpp's terms: byte-level BPE under one of its splitting rules, or SentencePiece's BPE.

llama.cpp has no general pipeline of steps, only rules by name. The name is found from the tokenizer's own steps.
"""

from dataclasses import dataclass

from gguf import TokenType
from tokenizers import Regex
from tokenizers.pre_tokenizers import Split

from lmkiln.exports.gguf_architectures import NotConvertible
from lmkiln.tokenizer.byte_level import longest_of
from lmkiln.tokenizer.definition import Definition, Json

SPACE = "▁"
BYTE_TOKENS = {f"<0x{byte:02X}>" for byte in range(256)}
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = QWEN2.replace(rf"|{DIGIT}|", rf"|{DIGIT}{{1,3}}|")
# By the patterns that split the text in turn, and by whether a word that is a token skips the merges.
SPLITTING = {
    ((GPT2,), False): "gpt-2",
    ((DIGIT, GPT2), False): "smollm",
    ((QWEN2,), False): "qwen2",
    ((LLAMA3,), True): "llama-bpe",
    ((LLAMA3,), False): "dbrx",
}
OTHER_KINDS = {
    "Unigram": "its tokenizer is a unigram one, and llama.cpp's would lose line breaks and rare characters",
    "WordLevel": "its tokenizer takes whole words, and llama.cpp has no such kind",
}
WAY_OUT = "A model that is trained with tokenizer.kind=bpe converts."
TO_SPACE_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}


@dataclass(frozen=True)
class Vocabulary:
    splitting: str | None
    """None for SentencePiece, which has scores in place of merges."""
    tokens: list[str]
    types: list[TokenType]
    merges: list[str]
    scores: list[float]
    prefixes_space: bool = False
    """Whether llama.cpp puts a space before the text, and after each special token."""
    opening: str = ""
    """What a template must begin with, where the tokenizer puts a space before the text alone."""


def vocabulary_of(definition: Definition, has_template: bool) -> Vocabulary:
    model = definition.spec["model"]
    check_kind(model["type"])
    if any(model.get(key) for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix")):
        raise NotConvertible(f"its tokenizer marks the parts of words or drops merges, unlike llama.cpp's. {WAY_OUT}")
    for token in definition.added_tokens:
        if flags := [flag for flag in ("lstrip", "rstrip", "single_word") if token.get(flag)]:
            raise NotConvertible(f"its token {token['content']} has {flags[0]}, which llama.cpp would ignore.")
    return _sentencepiece(definition, has_template) if model.get("byte_fallback") else _byte_level(definition)


def check_kind(kind: str) -> None:
    if kind != "BPE":
        raise NotConvertible(f"{OTHER_KINDS.get(kind, f'its tokenizer is of the kind {kind}')}. {WAY_OUT}")


def _steps(part: Json | None) -> list[Json]:
    if part and part["type"] == "Sequence":
        return [step for each in part.get("normalizers") or part.get("pretokenizers", []) for step in _steps(each)]
    return [part] if part else []


def _unknown_step(step: Json) -> NotConvertible:
    return NotConvertible(f"its tokenizer has a step, {step['type']}, that llama.cpp would not take. {WAY_OUT}")


def _listed(definition: Definition, types: dict[str, TokenType]) -> tuple[list[str], list[TokenType]]:
    """By id. An id that no token has still takes a place."""
    added = {
        each["content"]: TokenType.CONTROL if each["special"] else TokenType.USER_DEFINED
        for each in definition.added_tokens
    }
    by_id, types = {number: token for token, number in definition.ids.items()}, added | types
    ids = range(max(by_id) + 1)
    tokens = [by_id.get(number) or unused_token(number) for number in ids]
    return tokens, [types.get(by_id[n], TokenType.NORMAL) if by_id.get(n) else TokenType.UNUSED for n in ids]


def unused_token(number: int) -> str:
    return f"[PAD{number}]"


def _merges(model: Json) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def _byte_level(definition: Definition) -> Vocabulary:
    spec, model = definition.spec, definition.spec["model"]
    # Qwen's has NFC, which llama.cpp leaves out. That changes only text that is not composed already.
    if others := [step for step in _steps(spec["normalizer"]) if step["type"] != "NFC"]:
        raise _unknown_step(others[0])
    steps = _steps(spec["pre_tokenizer"])
    patterns = tuple(pattern for step in steps for pattern in _patterns(step))
    splitting = SPLITTING.get((patterns, bool(model.get("ignore_merges"))))
    if not splitting or steps[-1]["type"] != "ByteLevel":
        raise NotConvertible(
            f"its tokenizer splits text by {' and then '.join(patterns) or 'no rule'}, which is not the rule of GPT-2, "
            f"SmolLM, Qwen2 or Llama 3. {WAY_OUT}"
        )
    if not model["merges"]:
        raise NotConvertible("its tokenizer has no merges, and llama.cpp needs one. Raise tokenizer.vocab_size.")
    return Vocabulary(splitting, *_listed(definition, {}), [" ".join(pair) for pair in _merges(model)], [])


def _patterns(step: Json) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT]
        # The known patterns match every character, so keeping their matches is the same as isolating them.
        case {"pattern": {"Regex": pattern}, "behavior": "Isolated"} | {
            "pattern": {"Regex": pattern},
            "behavior": "Removed",
            "invert": True,
        }:
            return [pattern]
    raise _unknown_step(step)


def _sentencepiece(definition: Definition, has_template: bool) -> Vocabulary:
    model, scheme, symbols = definition.spec["model"], "never", []
    for step in _steps(definition.spec["normalizer"]) + _steps(definition.spec["pre_tokenizer"]):
        match step:
            case {"type": "Prepend", "prepend": " " | "▁"}:
                scheme = "always"
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                scheme = step["prepend_scheme"]
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
                symbols = _symbols(pattern, list(model["vocab"]), step)
            # Gemma's split at spaces, of which none is left by then, and lmkiln's guard of whole-word look-ups.
            case {"type": "Split", "behavior": "MergedWithPrevious", "pattern": pattern} if (
                pattern == {"String": " "} or symbols
            ):
                pass
            case _ if step != TO_SPACE_MARK:
                raise _unknown_step(step)
    if not model["vocab"].keys() >= BYTE_TOKENS:
        raise NotConvertible(f"its tokenizer lacks the token of some byte, on which llama.cpp would stop. {WAY_OUT}")
    # llama.cpp joins the neighbours that spell the token with the best score, so the order of the merges is the score.
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(_merges(model))))}
    own = dict.fromkeys(BYTE_TOKENS, TokenType.BYTE) | dict.fromkeys(symbols, TokenType.USER_DEFINED)
    # An added token matches the text as it is written. Spaces reach these through the merges.
    own |= {
        each["content"]: TokenType.NORMAL
        for each in definition.added_tokens
        if SPACE in each["content"] and each["content"] in ranks
    }
    tokens, types = _listed(definition, own | {model.get("unk_token"): TokenType.UNKNOWN})
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    spelled = {symbol: symbol.replace(SPACE, " ") for symbol in symbols}
    prefixes_space = scheme == "always" or (scheme == "first" and not has_template)
    opening = " " if scheme == "first" and has_template else ""
    return Vocabulary(None, [spelled.get(token, token) for token in tokens], types, [], scores, prefixes_space, opening)


def _symbols(pattern: str, tokens: list[str], step: Json) -> list[str]:
    """lmkiln's import of a SentencePiece model keeps the user's symbols whole with a pattern that lists them."""
    split = Split(Regex(pattern), "removed", invert=True)
    symbols = [token for token in tokens if [part for part, _ in split.pre_tokenize_str(token)] == [token]]
    if longest_of(symbols) != pattern:
        raise _unknown_step(step)
    return symbols
