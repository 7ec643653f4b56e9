"""The tokenizers library's own formats: tokenizer.json, and vocab.json with merges.txt."""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from lmkiln.errors import KilnError
from lmkiln.tokenizer.byte_level import spell
from lmkiln.tokenizer.companions import MERGES_FILE
from lmkiln.tokenizer.definition import Definition, read_json
from lmkiln.tokenizer.importers.imported import Imported, Original
from lmkiln.tokenizer.importers.sidecars import USUAL_END_TOKENS, Sidecars
from lmkiln.tokenizer.patterns import cut_spellings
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
    merges = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    if broken := [merge for merge in merges if len(merge) != 2]:
        raise ValueError(f"the merge {' '.join(broken[0])!r} is not two tokens. Correct that line.")
    tokenizer = Tokenizer(models.BPE(vocab, merges))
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

    def encode(texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    specials = definition.special_ids
    spelled = zip(specials.items(), encode(list(specials)), strict=True)
    unknown_id = definition.unknown_id
    leaking = [text for (text, own), ids in spelled if own in ids and own != unknown_id and len(text) > 1]
    cut_spellings(definition, dict.fromkeys(leaking, 1))
    return Imported(definition, Original("tokenizers", encode, is_foreign=False))
