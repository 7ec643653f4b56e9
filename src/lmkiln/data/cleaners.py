"""The cleaners: the built-in ones by name, and a user's own function, whose source is in the cache key.

Each maps a column of texts to another, with null for a document that it refuses.
"""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from modulefinder import ModuleFinder
from pathlib import Path
from socket import gethostname
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.recipe.data import anchor_cleaner
from lmkiln.runtime.errors import KilnError, did_you_mean
from lmkiln.store.checksums import read_checksum, value_checksum

# In order. No rule reaches over a line end, so a stray quote or bracket spoils one line at most.
RULES = (
    (r" @([-,.])@ ", r"\1"),
    (r" ([:;.,!?])( |\n|$)", r"\1\2"),
    # Once more for marks that follow each other, whose space the first match took.
    (r" ([:;.,!?])( |\n|$)", r"\1\2"),
    (r"\( *([^)\n]*?) *\)", r"(\1)"),
    (r"\[ *([^\]\n]*?) *\]", r"[\1]"),
    (r"\{ *([^}\n]*?) *\}", r"{\1}"),
    (r'" *([^"\n]*?) *"', r'"\1"'),
    (r" '(s|t|d|m|ll|re|ve)\b", r"'\1"),
    (r"(?m)(^| )' ([^\n]*?) '( |$|[:;.,!?)])", r"\1'\2'\3"),
    (r"s ' ", "s' "),
    (r" ° ", "°"),
    (r"= = = =", "===="),
    (r"= = =", "==="),
    (r"= =", "=="),
    (r" ?\n ?", "\n"),
)

Cleaner = Callable[[pa.Array], pa.Array]
# Anything but printable ASCII, and the ampersand that begins an HTML entity.
FTFY_COULD_CHANGE = r"[^\t\n -%'-~]"

TextFunction = Callable[[str], str | None]


def detokenize_wikitext(texts: pa.Array) -> pa.Array:
    for pattern, replacement in RULES:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def fix_with_ftfy(texts: pa.Array) -> pa.Array:
    import ftfy

    suspect = pc.match_substring_regex(texts, FTFY_COULD_CHANGE)
    fixed = [ftfy.fix_text(text, normalization="NFKC") for text in texts.filter(suspect).to_pylist()]
    return pc.replace_with_mask(texts, suspect, pa.array(fixed, texts.type))


def collapse_whitespace(texts: pa.Array) -> pa.Array:
    words = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(texts))
    return pc.binary_join(words, pa.scalar(" ", texts.type))


def strip_final_period(texts: pa.Array) -> pa.Array:
    without_last = pc.utf8_rtrim_whitespace(pc.utf8_slice_codeunits(texts, 0, -1))
    return pc.if_else(pc.ends_with(texts, "."), without_last, texts)


CLEANERS: dict[str, Cleaner] = {
    "ftfy": fix_with_ftfy,
    "wikitext": detokenize_wikitext,
    "collapse_whitespace": collapse_whitespace,
    "strip_final_period": strip_final_period,
}


@dataclass(frozen=True)
class OwnFunction:
    key: str
    """Of the recipe."""
    file: Path
    package: str
    function: str
    # The modules beside the file that it imports. They are in the checksum too.
    neighbours: tuple[tuple[str, Path], ...]
    checksum: str

    def load(self) -> Callable[[Any], Any]:
        # On a cluster's worker too: another file's results must not be stored under this one's checksum.
        if _checksum(self.file, self.function, self.neighbours) != self.checksum:
            raise KilnError(
                f"{self.key}: {self.file} is missing or changed on {gethostname()}. Run again once it is the same."
            )
        namespace = self._run_module()
        if not callable(namespace.get(self.function)):
            hint = did_you_mean(self.function, [name for name, item in namespace.items() if inspect.isfunction(item)])
            raise KilnError(f"{self.key}: {self.file} has no function {self.function}. {hint}")
        return namespace[self.function]

    def _run_module(self) -> dict[str, Any]:
        """From the source as it is now: an earlier import could be older than the checksum."""
        for name, _ in self.neighbours:
            sys.modules.pop(name, None)
        namespace: dict[str, Any] = {"__name__": __name__, "__package__": self.package, "__file__": str(self.file)}
        sys.path.insert(0, str(self.file.parent))
        try:
            exec(compile(self.file.read_bytes(), self.file, "exec"), namespace)
        except Exception as error:
            raise KilnError(f"{self.key}: {self.file} cannot be imported. {describe_failure(error)}") from None
        finally:
            sys.path.remove(str(self.file.parent))
        return namespace


def find_own_function(key: str, name: str) -> OwnFunction:
    """From `module:function` or `path/to/file.py:function`."""
    module, _, function = anchor_cleaner(name, Path.cwd()).rpartition(":")
    file, package = (Path(module), "") if module.endswith(".py") else _find_module(module)
    if not file.is_file():
        raise KilnError(f"{key}: there is no {module}. Put the module beside the recipe, or install it.")
    neighbours = tuple(_imported_neighbours(file).items())
    return OwnFunction(key, file, package, function, neighbours, _checksum(file, function, neighbours))


def _checksum(file: Path, function: str, neighbours: tuple[tuple[str, Path], ...]) -> str:
    sources = [file, *(source for _, source in neighbours)]
    return value_checksum([function, [source.is_file() and read_checksum(source) for source in sources]])


def describe_failure(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({Path(frame.filename).name}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"


def _find_module(module: str) -> tuple[Path, str]:
    with suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(module)) and spec.origin:
            return Path(spec.origin), spec.parent or ""
    return Path(), ""


def _imported_neighbours(file: Path) -> dict[str, Path]:
    finder = ModuleFinder([str(file.parent)])
    # Loading says what is wrong with the file.
    with suppress(SyntaxError, ImportError):
        finder.run_script(str(file))
    found = {name: vars(module)["__file__"] for name, module in sorted(finder.modules.items()) if name != "__main__"}
    return {name: Path(source) for name, source in found.items() if source}
