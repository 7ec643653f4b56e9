"""Which files of a repo make a transformers model."""

from fnmatch import filter as matching
from fnmatch import fnmatchcase
from pathlib import Path

from lmkiln.data.templates import PROMPT_FORMAT_FILE
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import listed
from lmkiln.sources.repos import Repo
from lmkiln.tokenizer.definition import CONFIG_FILE, TOKENIZER_FILE, read_json
from lmkiln.tokenizer.stages import imported_tokenizer

# In order of preference. transformers reads the second kind with weights_only, which runs no code.
WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
FROM_SCRATCH = "from_scratch"
SETTINGS = ("config.json", "generation_config.json", PROMPT_FORMAT_FILE)
VOCABULARY_KEYS = ("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size")
# Whatever transformers would load. Nothing else in a folder is exported or sent, and nothing else in a repo is removed.
MODEL_FILES = (
    "*.safetensors", "*.index.json", "pytorch_model*.bin", "tf_model*.h5", "flax_model*.msgpack", "adapter_model.bin",
    "config.json", "generation_config.json", "adapter_config.json", "lmkiln.json",
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
    "vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model",
)  # fmt: skip
MODEL_FOLDERS = ("", "adapter")
NOTICES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE")


def is_model_file(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    return folder in MODEL_FOLDERS and any(fnmatchcase(name, pattern) for pattern in MODEL_FILES)


def fetch_model(repo: Repo) -> Path:
    if "adapter_config.json" in repo.files:
        raise KilnError(_adapter_refusal(repo))
    weights = next(filter(None, (matching(repo.files, pattern) for pattern in WEIGHTS)), [])
    if not weights or "config.json" not in repo.files:
        raise KilnError(
            f"{repo.name} is not a model: it needs config.json and weights, but holds {listed(repo.files)}."
        )
    return repo.fetch([*weights, *(name for name in SETTINGS if name in repo.files)])


def tokenizer_folder(repo: Repo) -> Path:
    """Our own exports hold the very tokenizer that they were trained with. Others' may come in any format."""
    if PROMPT_FORMAT_FILE in repo.files:
        return repo.fetch([TOKENIZER_FILE, CONFIG_FILE, PROMPT_FORMAT_FILE])
    return imported_tokenizer(repo, []).path


def is_from_scratch(folder: Path) -> bool:
    """Whether lmkiln made this model from random weights, in one run or in several."""
    return (folder / PROMPT_FORMAT_FILE).exists() and bool(read_json(folder / PROMPT_FORMAT_FILE).get(FROM_SCRATCH))


def _adapter_refusal(repo: Repo) -> str:
    merge = "merge it with peft's merge_and_unload(), save the result in a new folder, and name that."
    if "config.json" not in repo.files:
        return f"{repo.name} is a peft adapter, not a whole model.\nName its base model, or {merge}"
    return (
        f"{repo.name} holds both a model and a peft adapter, and does not say whether the weights include it.\n"
        f"To take the weights as they are, name a folder without the adapter_* files. To apply the adapter, {merge}"
    )
