"""What the convert-tokenizer flow and `lmkiln tokenizer convert` both run."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from lmkiln.data.readers.reading import source_texts
from lmkiln.recipe.data import Origin, Reading
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import resolve_repo
from lmkiln.sources.resolving import resolve_source
from lmkiln.sources.source import Source
from lmkiln.store.artifact import Counts
from lmkiln.tokenizer.converting import convert

LINES_PER_PASSAGE = 16


def convert_source(
    source: str,
    out: Path,
    revision: str | None,
    pattern: str | None,
    check: Sequence[str],
    open_pr: str | None,
    overwrite: bool,
) -> Counts:
    repo = resolve_repo(source, revision)
    checks = _texts_to_check(_resolve_checks(check)) if check else ()
    out = out.expanduser()
    counts = convert(repo, out, pattern, checks, overwrite=overwrite)
    result = counts | {"out": str(out.absolute()), "commit": repo.commit, "pull_request": None}
    if open_pr:
        from lmkiln.tokenizer.pull_request import open_pull_request

        result["pull_request"] = open_pull_request(open_pr, out, counts)
    return result


def _resolve_checks(names: Sequence[str]) -> Source:
    try:
        return resolve_source(Origin(source=list(names), format="text"))
    except KilnError as error:
        raise KilnError(str(error).replace("data.source", "--check")) from None


def _texts_to_check(source: Source) -> Iterator[list[str]]:
    """Every line alone, then in passages, since much goes wrong at line ends."""
    for texts in source_texts(source, Reading(), "Checking"):
        lines = [line for text in texts.to_pylist() for line in text.split("\n")]
        yield lines
        yield ["\n".join(lines[start : start + LINES_PER_PASSAGE]) for start in range(0, len(lines), LINES_PER_PASSAGE)]
