"""The tokenizers library's own formats: tokenizer.json, and vocab.json with merges.txt."""

import json
from functools import partial
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.byte_level import cut_spellings, spell
from lmkiln.tokenizer.definition import MERGES_FILE, Definition, read_json
from lmkiln.tokenizer.importers.sidecars import USUAL_END_TOKENS, Encode, Imported, Original, Sidecars
from lmkiln.tokenizer.special_tokens import FLAGS

GPT2_CLASSES = ("", "GPT2Tokenizer", "PreTrainedTokenizer", "TokenizersBackend")


def load_tokenizer_json(path: Path) -> Tokenizer:
    text = json.dumps(read_json(path))
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        reason = str(error).partition(" at line ")[0]
        raise KilnError(f"{path} is not a tokenizer.json: {reason}. Name the tokenizer's own file.") from None


def import_tokenizer_json(path: Path, sidecars: Sidecars) -> Imported:
    return _import(load_tokenizer_json(path), sidecars)


def import_vocab_and_merges(path: Path, sidecars: Sidecars) -> Imported:
    if not (merges := path.with_name(MERGES_FILE)).is_file():
        raise KilnError(f"{path} is only a vocabulary. Put its {MERGES_FILE} beside it.")
    is_plain = sidecars.tokenizer_class in GPT2_CLASSES
    try:
        tokenizer = _like_gpt2(path, merges, sidecars) if is_plain else _by_class(path.parent, sidecars.tokenizer_class)
    except Exception as error:  # Neither library raises anything more specific.
        raise KilnError(f"{path} and its {MERGES_FILE} cannot be imported: {error}") from None
    return _import(tokenizer, sidecars)


def _like_gpt2(vocab_path: Path, merges_path: Path, sidecars: Sidecars) -> Tokenizer:
    vocab = read_json(vocab_path)
    if spell(b" ") not in vocab or any(token.endswith("</w>") for token in vocab):
        raise ValueError("they are not byte-level. Put the tokenizer_config.json that names their class beside them.")
    lines = merges_path.read_text("utf-8-sig").splitlines()
    merges = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
    if broken := [merge for merge in merges if len(merge) != 2]:
        raise ValueError(f"the merge {' '.join(broken[0])!r} is not two tokens. Correct that line.")
    tokenizer = Tokenizer(models.BPE(vocab, [(left, right) for left, right in merges]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(sidecars.settings.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([token for token in USUAL_END_TOKENS if token in vocab])
    return tokenizer


def _by_class(folder: Path, class_name: str) -> Tokenizer:
    """The two files do not say how text is split before it is merged. The class does."""
    import transformers

    if not hasattr(transformers, class_name):
        raise ValueError(f"only their own code ({class_name}) knows how they split text, and that is never run.")
    return getattr(transformers, class_name).from_pretrained(folder).backend_tokenizer


def _import(tokenizer: Tokenizer, sidecars: Sidecars) -> Imported:
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    definition = Definition.of(tokenizer)
    sidecars.apply_to(definition)
    tokenizer.add_tokens(
        [AddedToken(token["content"], **{flag: token[flag] for flag in FLAGS}) for token in definition.added_tokens]
    )
    tokenizer.encode_special_tokens = True
    encode = partial(_encode, tokenizer)
    _keep_spellings_text(definition, encode)
    return Imported(definition, Original("tokenizers", encode, is_foreign=False))


def _encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    try:
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
    except Exception as error:  # The library raises nothing more specific.
        raise KilnError(f"This tokenizer fails on text that it does not know: {error}. Correct its model.") from None


def _keep_spellings_text(definition: Definition, encode: Encode) -> None:
    """A model whose vocabulary lists a special token can find it in a document: within a word, or as a whole one."""
    specials = {text: own for text, own in definition.special_ids.items() if own != definition.unknown_id}

    def found_in(form: str) -> set[str]:
        rows = zip(specials, encode([form.format(text) for text in specials]), strict=True)
        return {text for text, ids in rows if specials[text] in ids and len(text) > 1}

    within_words = found_in("a{}b")
    cut_spellings(definition, dict.fromkeys(sorted(within_words), 1))
    cut_spellings(definition, dict.fromkeys(sorted(found_in("{}") - within_words), 1), anchored=True)
