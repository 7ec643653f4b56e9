"""Makes AutoTokenizer give an exported model the ids that it was trained on."""

import json
from pathlib import Path

from transformers import AutoTokenizer
from transformers.models.auto.tokenization_auto import MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS

from lmkiln.tokenizer.definition import CONFIG_FILE, Definition
from lmkiln.tokenizer.hard_text import hard_texts


def pin_tokenizer_class(folder: Path, model_type: str) -> None:
    """For some model types, such as qwen2, it builds their usual tokenizer whatever class the folder names."""
    if model_type not in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS or _loads_faithfully(folder):
        return
    path = folder / CONFIG_FILE
    # With any auto_map it takes the named class. This one points to no code.
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"auto_map": {"AutoTokenizer": [None, None]}}, indent=2))


def _loads_faithfully(folder: Path) -> bool:
    definition = Definition.read(folder)
    ours, texts = definition.build(), hard_texts(definition)
    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return all(loaded.encode(text) == ours.encode(text).ids for text in texts)
    except Exception:  # another kind of tokenizer can fail on our vocabulary in any way
        return False
