"""nanochat's tokenizer.pkl, a pickled tiktoken Encoding, read as data."""

import io
import pickle
import pickletools
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from lmkiln.errors import KilnError
from lmkiln.tokenizer.definition import TokenId
from lmkiln.tokenizer.importers.imported import Imported
from lmkiln.tokenizer.importers.sidecars import Sidecars
from lmkiln.tokenizer.importers.tiktoken_ranks import import_ranks
from lmkiln.tokenizer.special_tokens import add_tokens, set_frame

START_TOKEN = "<|bos|>"
# No Encoding holds these. Nested, a few bytes of them take years to hash.
HASHED_CONTAINERS = {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "FROZENSET"}


class _State(BaseModel):
    model_config = ConfigDict(strict=True)

    pat_str: str
    mergeable_ranks: dict[bytes, TokenId]
    special_tokens: dict[str, TokenId]


class _Encoding:
    """Stands in for tiktoken's class, and only keeps what it is given."""

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _AsksForCode(Exception):
    pass


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) != ("tiktoken.core", "Encoding"):
            raise _AsksForCode(f"it asks for {module}.{name}, which could run code")
        # A class of its own each time, since a pickle can also set a class's attributes.
        return type("Encoding", (_Encoding,), {})


def import_pickle(path: Path, sidecars: Sidecars) -> Imported:
    state = _read_state(path)
    imported = import_ranks(path, state.mergeable_ranks, state.pat_str)
    definition = imported.definition
    add_tokens(definition, [{"content": content, "id": token_id} for content, token_id in state.special_tokens.items()])
    if START_TOKEN in state.special_tokens:
        # The next document's start is all that tells nanochat's models where one ends.
        definition.config |= {"bos_token": START_TOKEN, "eos_token": START_TOKEN}
        set_frame(definition, [state.special_tokens[START_TOKEN]], [])
    sidecars.apply_to(definition)
    return imported


def _harmless_part(data: bytes) -> bytes:
    """Blanked from the first opcode that could exhaust the machine. The unpickler still names any code before it."""
    last = 0
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):
        for opcode, argument, position in pickletools.genops(data):
            last = position or 0
            # The unpickler fills a table as long as the highest index.
            if opcode.name in HASHED_CONTAINERS or (opcode.name.endswith("PUT") and int(str(argument)) > len(data)):
                break
        else:
            return data
    return data[:last].ljust(len(data), b"\0")


def _read_state(path: Path) -> _State:
    try:
        return _State.model_validate(_DataUnpickler(io.BytesIO(_harmless_part(path.read_bytes()))).load().state)
    except Exception as error:  # A damaged pickle can raise anything.
        reason = (
            error if isinstance(error, _AsksForCode) else "it is damaged, or holds no pattern, ranks and special tokens"
        )
        raise KilnError(
            f"{path} is refused: {reason}. Nothing in it was run. Only a pickled tiktoken Encoding can be imported."
        ) from None
