"""What a file's name says about how to read it."""

from dataclasses import dataclass
from posixpath import splitext

FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".markdown": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".pt": "pt",
    ".pth": "pt",
    ".zip": "zip",
    ".tar": "tar",
}
ARCHIVES = ("zip", "tar")
# Under fsspec's names for them.
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2"}
TAR_SHORTHANDS = {".tgz": "gzip", ".tzst": "zstd", ".txz": "xz", ".tbz2": "bz2"}
SCHEMA_FILE = "recipe.schema.json"
# What `lmkiln init` writes beside the schema.
PROJECT_FILES = ("prefect.yaml", "prefect.toml", "recipe.yaml")
UNKNOWN_KIND_HINT = f"lmkiln reads {' '.join(FORMATS)}. To read another kind as one of these, set data.format."


@dataclass(frozen=True)
class Kind:
    format: str | None
    compression: str | None = None

    @property
    def is_readable(self) -> bool:
        """A compressed file that says no more about itself may be a tar, as OpenWebText's are."""
        return bool(self.format or self.compression)


def kind_of(name: str, forced_format: str | None = None) -> Kind:
    stem, suffix = splitext(name.lower())
    if suffix in TAR_SHORTHANDS:
        return Kind("tar", TAR_SHORTHANDS[suffix])
    compression = COMPRESSIONS.get(suffix)
    named = FORMATS.get(splitext(stem)[1] if compression else suffix)
    return Kind(named if named in ARCHIVES else forced_format or named, compression)


def is_hidden(name: str) -> bool:
    return any(part == "__MACOSX" or (part.startswith(".") and part not in (".", "..")) for part in name.split("/"))
