"""From what a recipe says to local files with checksums."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from lmkiln.recipe.data import Origin
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import listed
from lmkiln.runtime.redaction import without_secrets
from lmkiln.sources.buckets import find_in_bucket
from lmkiln.sources.chains import find_members, split_chain
from lmkiln.sources.downloads import FILE_NAME, check_sha256
from lmkiln.sources.heads import Head, head_name, head_of
from lmkiln.sources.hub_datasets import find_on_hub, narrow_to_saved_split
from lmkiln.sources.limit import Choice, UsableBytes, check_whole_download, choose_files
from lmkiln.sources.local import find_local
from lmkiln.sources.source import UNKNOWN_KIND_HINT, Fetched, Found, Source, SourceFile, SourceUnavailable, kind_of
from lmkiln.sources.synthetic import find_builtin
from lmkiln.sources.variables import hidden_name, hiding_variables, with_variables
from lmkiln.sources.web import find_on_web
from lmkiln.store.artifact import STANDS_FOR, Artifact, Composite
from lmkiln.store.checksums import file_checksums
from lmkiln.store.stage import Unhashed, stage

FINDERS: dict[str, Callable[[str, Origin], Found]] = {
    "file": find_local,
    "http": find_on_web,
    "https": find_on_web,
    "hf": find_on_hub,
    "builtin": find_builtin,
}
SETTINGS_OF_SOME_SOURCES = {"revision": "Hub repos", "config": "Hub data sets", "split": "Hub and saved data sets"}


def resolve_source(origin: Origin, usable_bytes: UsableBytes | None = None) -> Source:
    """Every location is listed before anything is fetched, so that the limit and the free space count for all."""
    locations = [origin.source] if isinstance(origin.source, str) else list(dict.fromkeys(origin.source))
    if origin.sha256 and len(locations) > 1:
        raise KilnError("data.sha256 is the checksum of one file, but data.source is a list. Leave it out.")
    finds = [_listed(location, origin, usable_bytes) for location in locations]
    _refuse_unheeded(origin, finds)
    choice = choose_files(finds, origin, usable_bytes)
    notes = [note for found in finds for note in found.notes]
    artifacts = [artifact for found in finds for artifact in found.artifacts]
    files: list[SourceFile] = []
    head = None
    for location, found in zip(locations, finds, strict=True):
        with _reading(location):
            fetched, own_head = _fetch(found, choice, origin)
            files += (replace(file, name=found.shown(file.name)) for file in _describe(fetched, found, origin))
        artifacts += fetched.artifacts
        head = head or own_head
    if choice:
        notes.append(choice.describe(head))
    if others := [name for found in finds for name in found.passed_over]:
        notes.append(f"Passed over {len(others):,} of unknown kinds: {listed(others)}.")
    # A file that two entries of a list both name is read once.
    source = Source(list({str(file.path): file for file in files}.values()), [_printable(note) for note in notes])
    seen = _record(source, Unhashed(artifacts))
    return replace(source, cached=seen.cached and all(artifact.cached for artifact in artifacts))


@stage("source", version=1)
def _record(data: Source, downloads: Unhashed[list[Artifact]], *, out: Path) -> Composite:
    """Holds no bytes. It notes that these were seen, so that a run and a plan can tell new data from old."""
    return Composite({STANDS_FOR: data.checksum, "files": len(data.files), "bytes": data.size}, tuple(downloads.value))


@contextmanager
def _reading(location: str) -> Iterator[Callable[[str], str]]:
    with hiding_variables(location) as hide:
        try:
            yield hide
        except (FileNotFoundError, PermissionError) as error:
            raise SourceUnavailable(
                f"Cannot read {error.filename}: {error.strerror}. Repair it, or leave it out."
            ) from None


def _listed(location: str, origin: Origin, usable_bytes: UsableBytes | None) -> Found:
    with _reading(location) as hide:
        found = _find(location, origin, usable_bytes)
    shown = partial(hidden_name, hide=hide)
    return replace(
        found, notes=list(map(hide, found.notes)), passed_over=list(map(shown, found.passed_over)), shown=shown
    )


def _fetch(found: Found, choice: Choice | None, origin: Origin) -> tuple[Fetched, Head | None]:
    if not choice:
        return found.fetch(found.names), None
    chosen = {file.name for file in choice.whole if file.found is found}
    names = [name for name in found.names if name in chosen]
    fetched = found.fetch(names) if names else Fetched({})
    if not (file := choice.to_cut) or file.found is not found:
        return fetched, None
    kind = kind_of(file.name, origin.format or found.forced_format)
    head = head_of(file.info, kind, choice.room, origin.max_expansion)
    cut = {head_name(file.name, kind, fetched.files): head.path / FILE_NAME} if head.size else {}
    return Fetched(fetched.files | cut, [*fetched.artifacts, head]), head


def _find(location: str, origin: Origin, usable_bytes: UsableBytes | None) -> Found:
    link, place = split_chain(with_variables(location))
    finder = FINDERS.get(place.partition("://")[0].lower() if "://" in place else "file", find_in_bucket)
    # The chain says what the file is, whatever its name.
    found = finder(place, origin.model_copy(update={"format": "text"}) if link else origin)
    if link or origin.sha256:
        rule = "data.sha256 is the checksum of one file" if origin.sha256 else "A chain leads into one archive"
        if len(found.names) != 1:
            raise KilnError(f"{rule}, but {without_secrets(place)} names {len(found.names):,} files.")
        check_whole_download(found, rule, origin, usable_bytes)
        fetched = found.fetch(found.names)
        (only,) = _describe(fetched, found, origin)
        if origin.sha256:
            check_sha256(only.name, only.checksum, origin.sha256)
        inner = (
            find_members(link, only, origin)
            if link
            else Found.on_disk(fetched.files, forced_format=found.forced_format)
        )
        artifacts = [*found.artifacts, *fetched.artifacts, *inner.artifacts]
        found = replace(inner, notes=found.notes, heeded=found.heeded, artifacts=artifacts)
    if not found.names:
        raise KilnError(
            f"{without_secrets(location)} holds no file to read. It holds {_printable(listed(found.passed_over))}.\n"
            + UNKNOWN_KIND_HINT
        )
    return narrow_to_saved_split(found, origin.split)


def _refuse_unheeded(origin: Origin, finds: list[Found]) -> None:
    for setting, owners in SETTINGS_OF_SOME_SOURCES.items():
        if (value := getattr(origin, setting)) and not any(setting in found.heeded for found in finds):
            raise KilnError(f"The source has no {setting} {value}: only {owners} have those. Leave the setting out.")


def _describe(fetched: Fetched, found: Found, origin: Origin) -> list[SourceFile]:
    paths, format = list(fetched.files.values()), origin.format or found.forced_format
    stats = [path.stat() for path in paths]
    return [
        SourceFile(path, _printable(name), checksum, stat.st_size, stat.st_mtime_ns, format)
        for name, path, stat, checksum in zip(fetched.files, paths, stats, file_checksums(paths), strict=True)
    ]


def _printable(name: str) -> str:
    """File names need not be valid Unicode, but reports must be."""
    return name.encode(errors="replace").decode()
