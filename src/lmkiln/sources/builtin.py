"""builtin://captions, the demo's generated table."""

from pathlib import Path

from lmkiln.errors import KilnError
from lmkiln.recipe.reading import Origin
from lmkiln.sources.source import Found
from lmkiln.store.artifact import Counts
from lmkiln.store.stage import stage

CAPTIONS = "builtin://captions"
FILE_NAME = "captions.parquet"


def find_builtin(location: str, origin: Origin) -> Found:
    from lmkiln.sources.synthetic import SYNTHETIC_VERSION

    if location != CAPTIONS:
        raise KilnError(f"{location} is not built in. The one built-in source is {CAPTIONS}.")
    artifact = _write_captions(SYNTHETIC_VERSION)
    note = f"{CAPTIONS} is synthetic: generated captions and scores, which describe no real image."
    return Found({FILE_NAME: artifact.path / FILE_NAME}, [note], [artifact])


@stage("builtin", version=1)
def _write_captions(captions_version: int, *, out: Path) -> Counts:
    import pyarrow.parquet as pq

    from lmkiln.sources.synthetic import synthetic_captions

    pq.write_table(synthetic_captions(), out / FILE_NAME)
    return {}
