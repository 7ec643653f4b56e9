"""zip://MEMBER::ARCHIVE and tar://MEMBER::ARCHIVE: some members of an archive, taken out into the store."""

import json
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from lmkiln.recipe.data import Origin
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import listed
from lmkiln.sources.archives import DAMAGE, Allowance, Member, decompressed, is_damage, tar_members, zip_members
from lmkiln.sources.source import (
    ARCHIVES,
    Found,
    SourceFile,
    SourceUnavailable,
    kind_of,
    matching,
    require_readable,
    select_readable,
)
from lmkiln.store.artifact import Counts
from lmkiln.store.stage import Unhashed, stage


def split_chain(location: str) -> tuple[str | None, str]:
    """The link that names members, if there is one, and the place of the file."""
    link, chained, place = location.partition("::")
    if not chained or "://" not in link or "://[" in link:
        return None, location
    if link.partition("://")[0] not in ARCHIVES or split_chain(place)[0]:
        raise KilnError("A chain in data.source is zip://MEMBER::ARCHIVE or tar://MEMBER::ARCHIVE, with one archive.")
    return link, place


def find_members(link: str, archive: SourceFile, origin: Origin) -> Found:
    artifact = _extract(archive, link, origin.format, Unhashed(origin))
    names, others = json.loads((artifact.path / "names").read_bytes())
    files = {name: artifact.path / str(number) for number, name in enumerate(names)}
    return Found.on_disk(files, artifacts=[artifact], passed_over=others)


@stage("extract", version=2)
def _extract(archive: SourceFile, link: str, format: str | None, origin: Unhashed[Origin], *, out: Path) -> Counts:
    protocol, _, pattern = link.partition("://")
    members = partial(_members, archive, protocol, origin.value.max_expansion)
    try:
        has_bytes = {name: bool(open_stream) for name, open_stream in members()}
        names, others = _select(has_bytes, pattern.removeprefix("./"), archive.name, origin.value)
        # Members are stored by number, so no name in the archive can lead out of the folder.
        files = {name: out / str(number) for number, name in enumerate(names)}
        for name, open_stream in members():
            if open_stream and name in files:
                with open_stream() as member, files[name].open("wb") as copy:
                    shutil.copyfileobj(member, copy, 1 << 20)
    except DAMAGE as error:
        if not is_damage(error):
            raise
        raise KilnError(f"{archive.name} cannot be read as a {protocol} archive: {error}. Get it again.") from None
    (out / "names").write_text(json.dumps([names, others]))
    return {}


def _members(archive: SourceFile, protocol: str, max_expansion: int) -> Iterator[Member]:
    allowance, compression = Allowance(archive.name, archive.size, max_expansion), kind_of(archive.name).compression
    with archive.path.open("rb") as file:
        stream = allowance.metered(decompressed(file, compression)) if compression and protocol == "tar" else file
        for name, open_stream in (tar_members if protocol == "tar" else zip_members)(stream, allowance):
            yield name.removeprefix("./").lstrip("/"), open_stream


def _select(has_bytes: dict[str, bool], pattern: str, archive: str, origin: Origin) -> tuple[list[str], list[str]]:
    if not (matches := matching(has_bytes, pattern)):
        raise SourceUnavailable(f"No member of {archive} matches {pattern}. It holds {listed(sorted(has_bytes))}.")
    if matches == [pattern]:
        require_readable(pattern, origin)
    readable, others = select_readable((name for name in matches if has_bytes[name]), origin)
    return readable, others + [f"{name} (a link)" for name in matches if not has_bytes[name]]
