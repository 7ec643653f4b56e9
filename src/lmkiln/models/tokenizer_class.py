"""Makes AutoTokenizer give an exported model the ids that it was trained on."""

import json
from pathlib import Path

from tokenizers import Tokenizer
from transformers import AutoTokenizer
from transformers.models.auto.tokenization_auto import MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS

from lmkiln.tokenizer.definition import CONFIG_FILE, TOKENIZER_FILE, Definition, read_json
from lmkiln.tokenizer.importers.sidecars import ROLES
from lmkiln.tokenizer.verifying import hard_texts

# A class adds its own spelling for any role that the folder leaves out, beyond the model's vocabulary.
NO_DEFAULT_TOKENS = dict.fromkeys(ROLES)


def pin_tokenizer_class(folder: Path, model_type: str) -> None:
    """For some model types, such as qwen2, it builds their usual tokenizer whatever class the folder names."""
    if model_type not in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS or _loads_faithfully(folder):
        return
    # Here this only makes that class read tokenizer.json as it stands: the folder names no code, and none is run.
    # An auto_map would do so too, but transformers 4 fails on one without code.
    settings = NO_DEFAULT_TOKENS | read_json(folder / CONFIG_FILE) | {"trust_remote_code": True}
    (folder / CONFIG_FILE).write_text(json.dumps(settings, indent=2))


def _loads_faithfully(folder: Path) -> bool:
    definition = Definition.read(folder)
    ours, texts = Tokenizer.from_file(str(folder / TOKENIZER_FILE)), hard_texts(definition)
    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        is_same_size = len(loaded) == ours.get_vocab_size()
        return is_same_size and all(loaded.encode(text) == ours.encode(text).ids for text in texts)
    except Exception:  # another kind of tokenizer can fail on our vocabulary in any way
        return False
