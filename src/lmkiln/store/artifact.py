"""What a stage makes."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# What a stage reports of its work. It lies in the manifest and is in no checksum.
Counts = dict[str, Any]
# Under this count, an artifact gives another checksum by which later stages know it.
STANDS_FOR = "stands_for"


@dataclass(frozen=True)
class Artifact:
    """A local folder of finished files. The key says what made it, the checksum what it holds."""

    stage: str
    key: str
    checksum: str
    path: Path
    counts: Counts
    parts: tuple["Artifact", ...] = ()
    cached: bool = False
    # When its files were last known to be whole.
    checked: float = field(default_factory=time.time, compare=False)


@dataclass(frozen=True)
class Composite:
    """What a stage returns when its artifact also consists of others, such as one for each shard."""

    counts: Counts
    parts: tuple[Artifact, ...]
