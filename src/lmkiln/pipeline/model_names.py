"""From a folder, a Hub id or NAME@champion to the files of a model and of its tokenizer."""

from pathlib import Path

from lmkiln.data.templates import PROMPT_FORMAT_FILE
from lmkiln.sources.repos import Repo, resolve_repo
from lmkiln.tokenizer.definition import CONFIG_FILE, TOKENIZER_FILE
from lmkiln.tokenizer.stages import imported_tokenizer


def name_and_label(model: str) -> tuple[str, str] | None:
    """Of a registered model. A folder may have an @ in its name too."""
    name, at, label = model.partition("@")
    return (name, label) if at and not Path(model).exists() else None


def resolve_model(model: str) -> Repo:
    if not (registered := name_and_label(model)):
        return resolve_repo(model)
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.registry import model_folder, named_version

    with connection() as client:
        return resolve_repo(str(model_folder(client, named_version(client, *registered))))


def tokenizer_folder(repo: Repo) -> Path:
    """Our own exports hold the very tokenizer that they were trained with. Others' may come in any format."""
    if PROMPT_FORMAT_FILE in repo.files:
        return repo.fetch([TOKENIZER_FILE, CONFIG_FILE, PROMPT_FORMAT_FILE])
    return imported_tokenizer(repo, []).path
