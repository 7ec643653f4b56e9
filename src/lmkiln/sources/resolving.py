"""From what a recipe says to local files with checksums."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from lmkiln.recipe.data import Origin
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import listed
from lmkiln.runtime.redaction import without_secrets
from lmkiln.sources.buckets import find_in_bucket
from lmkiln.sources.chains import find_members, split_chain
from lmkiln.sources.downloads import check_sha256
from lmkiln.sources.hub_datasets import find_on_hub, narrow_to_saved_split
from lmkiln.sources.local import find_local
from lmkiln.sources.source import UNKNOWN_KIND_HINT, Found, Source, SourceFile, SourceUnavailable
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


def resolve_source(origin: Origin) -> Source:
    locations = [origin.source] if isinstance(origin.source, str) else list(dict.fromkeys(origin.source))
    if origin.sha256 and len(locations) > 1:
        raise KilnError("data.sha256 is the checksum of one file, but data.source is a list. Leave it out.")
    resolved = [_resolve(location, origin) for location in locations]
    finds, files = [found for found, _ in resolved], [file for _, files in resolved for file in files]
    _refuse_unheeded(origin, finds)
    notes = [note for found in finds for note in found.notes]
    if others := [name for found in finds for name in found.passed_over]:
        notes.append(f"Passed over {len(others):,} of unknown kinds: {listed(others)}.")
    # A file that two entries of a list both name is read once.
    source = Source(list({str(file.path): file for file in files}.values()), [_printable(note) for note in notes])
    artifacts = [artifact for found in finds for artifact in found.artifacts]
    seen = _record(source, Unhashed(artifacts))
    return replace(source, cached=seen.cached and all(artifact.cached for artifact in artifacts))


@stage("source", version=1)
def _record(data: Source, downloads: Unhashed[list[Artifact]], *, out: Path) -> Composite:
    """Holds no bytes. It notes that these were seen, so that a run and a plan can tell new data from old."""
    return Composite({STANDS_FOR: data.checksum, "files": len(data.files), "bytes": data.size}, tuple(downloads.value))


def _resolve(location: str, origin: Origin) -> tuple[Found, list[SourceFile]]:
    with hiding_variables(location) as hide:
        try:
            found = _find(location, origin)
            files = [replace(file, name=hidden_name(file.name, hide)) for file in _describe(found, origin)]
        except (FileNotFoundError, PermissionError) as error:
            raise SourceUnavailable(
                f"Cannot read {error.filename}: {error.strerror}. Repair it, or leave it out."
            ) from None
    others = [hidden_name(name, hide) for name in found.passed_over]
    return replace(found, notes=list(map(hide, found.notes)), passed_over=others), files


def _find(location: str, origin: Origin) -> Found:
    link, place = split_chain(with_variables(location))
    finder = FINDERS.get(place.partition("://")[0].lower() if "://" in place else "file", find_in_bucket)
    # The chain says what the file is, whatever its name.
    found = finder(place, origin.model_copy(update={"format": "text"}) if link else origin)
    if origin.sha256:
        only = _only_file(found, "data.sha256 is the checksum of one file", place, origin)
        check_sha256(only.name, only.checksum, origin.sha256)
    if link:
        members = find_members(link, _only_file(found, "A chain leads into one archive", place, origin), origin)
        found = replace(members, notes=found.notes, heeded=found.heeded, artifacts=found.artifacts + members.artifacts)
    if not found.files:
        raise KilnError(
            f"{without_secrets(location)} holds no file to read. It holds {_printable(listed(found.passed_over))}.\n"
            + UNKNOWN_KIND_HINT
        )
    return narrow_to_saved_split(found, origin.split)


def _refuse_unheeded(origin: Origin, finds: list[Found]) -> None:
    for setting, owners in SETTINGS_OF_SOME_SOURCES.items():
        if (value := getattr(origin, setting)) and not any(setting in found.heeded for found in finds):
            raise KilnError(f"The source has no {setting} {value}: only {owners} have those. Leave the setting out.")


def _only_file(found: Found, rule: str, place: str, origin: Origin) -> SourceFile:
    if len(found.files) != 1:
        raise KilnError(f"{rule}, but {without_secrets(place)} names {len(found.files):,} files.")
    return _describe(found, origin)[0]


def _describe(found: Found, origin: Origin) -> list[SourceFile]:
    paths, format = list(found.files.values()), origin.format or found.forced_format
    stats = [path.stat() for path in paths]
    return [
        SourceFile(path, _printable(name), checksum, stat.st_size, stat.st_mtime_ns, format)
        for name, path, stat, checksum in zip(found.files, paths, stats, file_checksums(paths), strict=True)
    ]


def _printable(name: str) -> str:
    """File names need not be valid Unicode, but reports must be."""
    return name.encode(errors="replace").decode()
