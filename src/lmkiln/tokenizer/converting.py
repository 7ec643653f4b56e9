"""Any supported tokenizer to a verified tokenizer.json."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import Repo
from lmkiln.store.artifact import Counts
from lmkiln.tokenizer.importers.finding import import_repo
from lmkiln.tokenizer.special_tokens import prepare_for_training, set_chat_template
from lmkiln.tokenizer.verifying import hard_texts, verify, vocabulary_texts


def convert(
    repo: Repo,
    out: Path,
    pattern: str | None = None,
    checks: Iterable[list[str]] = (),
    training_tokens: Sequence[str] | None = None,
    overwrite: bool = False,
    chat_template: str | None = None,
) -> Counts:
    """With `training_tokens`, even none, the result has those special tokens and an end token."""
    name, imported = import_repo(repo, pattern)
    definition, notes = imported.definition, imported.notes
    if training_tokens is not None:
        notes = notes + prepare_for_training(definition, list(training_tokens))
    set_chat_template(definition, chat_template)
    texts = hard_texts(definition)
    if imported.original.is_foreign:
        texts += vocabulary_texts(definition)
    with tempfile.TemporaryDirectory() as draft:
        definition.write(Path(draft))
        verified = verify(Path(draft), imported, chain([texts], checks))
        _deliver(Path(draft), out, overwrite)
    return {
        "kind": "pretrained",
        "file": name,
        "vocab_size": definition.vocab_size,
        "engine": imported.original.name,
        "texts_checked": verified.texts,
        "ties": verified.ties,
        "notes": notes,
    }


def _deliver(draft: Path, out: Path, overwrite: bool) -> None:
    moves = {file: out / file.name for file in sorted(draft.iterdir())}
    try:
        taken = [str(new) for old, new in moves.items() if new.exists() and new.read_bytes() != old.read_bytes()]
        if taken and not overwrite:
            raise KilnError(f"{' and '.join(taken)} would be lost. Choose another folder, or pass --overwrite.")
        out.mkdir(parents=True, exist_ok=True)
        for old, new in moves.items():
            # In the Hub's cache a file is a link, and writing through it would change the original.
            new.unlink(missing_ok=True)
            shutil.copyfile(old, new)
    except OSError as error:
        raise KilnError(f"{out} cannot be written to: {error.strerror}. Choose another folder.") from None
