"""zip://MEMBER::ARCHIVE and tar://MEMBER::ARCHIVE: some members of an archive, taken out into the store."""

import json
import shutil
from pathlib import Path
from typing import Any

from lmkiln.errors import KilnError
from lmkiln.recipe.reading import Origin
from lmkiln.sources.expansion import DAMAGE, Allowance
from lmkiln.sources.kinds import ARCHIVES, kind_of
from lmkiln.sources.selecting import matching, require_readable, select_readable
from lmkiln.sources.source import Found, SourceFile, SourceUnavailable, listed
from lmkiln.store.artifact import Counts
from lmkiln.store.keys import Unhashed
from lmkiln.store.stage import stage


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
    return Found(files, artifacts=[artifact], passed_over=others)


@stage("extract", version=1)
def _extract(archive: SourceFile, link: str, format: str | None, origin: Unhashed[Origin], *, out: Path) -> Counts:
    import fsspec

    protocol, _, pattern = link.partition("://")
    options = {"compression": kind_of(archive.name).compression} if protocol == "tar" else {}
    allowance = Allowance(archive.name, archive.size, origin.value.max_expansion)
    try:
        with archive.path.open("rb") as file:
            system = fsspec.filesystem(protocol, fo=file, skip_instance_cache=True, **options)
            names, others = _select(system, pattern, archive.name, origin.value)
            # Members are stored by number, so no name in the archive can lead out of the folder.
            for number, name in enumerate(names):
                with system.open(name) as member, (out / str(number)).open("wb") as copy:
                    shutil.copyfileobj(allowance.metered(member), copy, 1 << 20)
    except (*DAMAGE, RuntimeError) as error:
        raise KilnError(f"{archive.name} cannot be read as a {protocol} archive: {error}. Get it again.") from None
    (out / "names").write_text(json.dumps([names, others]))
    return {}


def _select(system: Any, pattern: str, archive: str, origin: Origin) -> tuple[list[str], list[str]]:
    members = system.find("")
    if not (matches := matching(members, pattern) or matching(members, f"./{pattern}")):
        raise SourceUnavailable(f"No member of {archive} matches {pattern}. It holds {listed(members)}.")
    if matches == [pattern]:
        require_readable(pattern, origin)
    return select_readable(matches, origin)
