"""The recipe's `data`: where it lies, how its files are read, and how documents are cleaned, deduplicated and split."""

import codecs
import os
import re
from pathlib import Path
from typing import Literal, Self

from pydantic import ByteSize, Field, NonNegativeInt, PositiveInt, TypeAdapter, field_validator, model_validator

from lmkiln.recipe.section import Section
from lmkiln.runtime.errors import did_you_mean

CLEANER_NAMES = ("ftfy", "wikitext", "collapse_whitespace", "strip_final_period")
FILTER_NAMES = ("gopher", "c4", "language", "pii")
# Larger documents are read in pieces, and their length is not known while they are cleaned.
MAX_LENGTH_BOUND = 1_000_000


def _size(text: str) -> int:
    """0 unless it is a number and a unit of bytes. A bare 200M could as well mean tokens."""
    is_size = re.fullmatch(r"(?i)\d{1,15}(\.\d+)? ?([kmgtp]i?)?b", text)
    return int(TypeAdapter(ByteSize).validate_python(text)) if is_size else 0


class Unpacking(Section):
    max_expansion: PositiveInt = 200
    """How many times its own size a compressed file or archive may grow to. Up to 256 MB is always allowed."""


class Origin(Unpacking):
    source: str | list[str] = Field(min_length=1)
    """A file, folder, glob or URL, or a list of them."""
    sha256: str | None = Field(default=None, pattern=r"^[0-9a-fA-F]{64}$")
    """The checksum that the file must have. For a member of an archive, the checksum of the archive."""
    revision: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The branch, tag or commit of a Hub source."""
    config: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The configuration of a Hub data set."""
    split: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The split of a Hub data set, or of a folder written by `save_to_disk`. By default train."""
    format: Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "pt"] | None = None
    """How every file is read, whatever its name. By default each file's suffix decides."""
    limit: str | None = None
    """Fetch and read only this much of the source, as its files are stored, such as 200MB or 1.5GB."""

    @field_validator("limit", mode="before")
    @classmethod
    def _is_a_size(cls, limit: object) -> object:
        if limit is not None and not _size(str(limit)):
            raise ValueError("Give a size with its unit, such as 500kB, 200MB or 1.5GB.")
        return limit

    @property
    def limit_bytes(self) -> int | None:
        return _size(self.limit) if self.limit else None


class Reading(Unpacking):
    text: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The column of text or chats, for tables. By default messages, else text, else the only one with words."""
    optional: list[str] = Field(default_factory=list)
    """Columns that may be empty, even in a row that has no other question or has a key that the others lack."""
    document: Literal["file", "line"] | None = None
    """What one document is, in text and Markdown files. By default the file."""
    separator: str | None = Field(default=None, min_length=1, max_length=1000)
    """The string that lies between the documents of a text file, such as <|endoftext|>."""
    header: bool | None = None
    """Whether a CSV or TSV file names its columns. If not, they are column1, column2 and so on."""
    delimiter: str | None = None
    """The character between the cells of a CSV or TSV file, or none if each row is one cell."""
    quoting: bool | None = None
    """Whether double quotes enclose cells. If false, they are text."""
    skip_rows: NonNegativeInt | None = None
    """The number of lines above the header of a CSV or TSV file."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark in scores. Needed only where a value such as 1,234 could mean two things."""
    encoding: str | None = None
    """The encoding of files that have no byte-order mark. By default UTF-8."""
    on_error: Literal["stop", "skip"] = "stop"
    """Whether a broken line or file stops the run, or is skipped, counted and listed."""

    @field_validator("separator", "delimiter")
    @classmethod
    def _unescape(cls, value: str | None) -> str | None:
        # A shell passes these on as a backslash and a letter.
        return value and value.replace("\\n", "\n").replace("\\t", "\t").replace("\r\n", "\n")

    @field_validator("delimiter")
    @classmethod
    def _is_one_character(cls, value: str | None) -> str | None:
        value = "\t" if value == "tab" else value
        if value not in (None, "none") and (len(str(value).encode()) != 1 or value in ('"', "\n", "\r")):
            raise ValueError("Give one ASCII character other than a quote or a line end, or tab, or none.")
        return value

    @field_validator("encoding")
    @classmethod
    def _is_known_encoding(cls, value: str | None) -> str | None:
        try:
            b"    ".decode(value or "utf-8", "ignore")
        except (LookupError, UnicodeError):
            raise ValueError(f"{value} is not a text encoding. Some are utf-8, cp1252, latin-1, utf-16-le.") from None
        return value and codecs.lookup(value).name

    @model_validator(mode="after")
    def _has_one_kind_of_document(self) -> Self:
        if self.separator and self.document:
            raise ValueError("Give document or separator, but not both.")
        return self


class Holdout(Section):
    fraction: float = Field(default=0.05, gt=0, lt=1)
    """The share of the data that is kept out of training and scored."""
    group_by: str | None = Field(default=None, coerce_numbers_to_str=True)
    """A column whose rows stay on one split together, such as an image id."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Chooses which part is held out."""
    source: str | list[str] | None = None
    """A holdout of your own, read like data.source. All of data.source is then trained on."""
    split: str | None = None
    """The split of that source, if it is a Hub data set or was written by `save_to_disk`. By default train."""

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        if self.split and not self.source:
            raise ValueError("a split needs its data set. Name that in data.holdout.source, even if it is data.source.")
        return self


class ClusterSettings(Section):
    """Changes only where the work is done, so it is in no key."""

    cluster: str | None = Field(default=None, pattern=r"^((tcp|tls)://)?([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}$")
    """A Dask scheduler, as tcp://HOST:8786, whose workers read, clean and tokenize. By default this machine does."""


class Preparation(ClusterSettings):
    map: str | None = Field(default=None, pattern=r".+:\w+$")
    """Your function from each row to another row, or to None to drop it, as module:function. It runs first."""
    clean: list[str] = Field(default_factory=list)
    """Cleaners, in order: ftfy, wikitext, collapse_whitespace, strip_final_period, or your own as module:function."""
    filters: list[str] = Field(default_factory=list, exclude_if=lambda names: not names)
    """Filters, in order: gopher, c4, language:en or language:de+fr, and pii, which masks personal details."""
    min_chars: int = Field(default=0, ge=0, le=MAX_LENGTH_BOUND)
    """Drop documents with fewer characters after cleaning."""
    max_chars: int | None = Field(default=None, gt=0, le=MAX_LENGTH_BOUND)
    """Drop documents with more characters after cleaning."""
    min_unique_tokens: int = Field(default=0, ge=0)
    """Drop documents with fewer distinct tokens."""
    dedup: Literal["none", "exact", "near"] = "none"
    """Keep one of each set of equal documents (exact), or of those that share most of their phrases (near)."""
    holdout: Holdout = Holdout()
    """Which documents are kept out of training."""

    @field_validator("clean", "filters", mode="before")
    @classmethod
    def _allow_one_name(cls, names: object) -> object:
        return [names] if isinstance(names, str) else names

    @field_validator("clean")
    @classmethod
    def _check_cleaners(cls, names: list[str]) -> list[str]:
        for name in names:
            if name not in CLEANER_NAMES and ":" not in name:
                hint = did_you_mean(name, CLEANER_NAMES)
                raise ValueError(f"there is no cleaner {name}. {hint} Name one of your own as module:function.")
        return names

    @field_validator("filters")
    @classmethod
    def _check_filters(cls, names: list[str]) -> list[str]:
        for name in names:
            if name.startswith("language") and not re.fullmatch(r"language:[a-z]{2,3}(\+[a-z]{2,3})*", name):
                raise ValueError("name the languages to keep by their codes, as in language:en or language:de+fr.")
            if not name.startswith("language") and name not in FILTER_NAMES:
                raise ValueError(f"there is no filter {name}. {did_you_mean(name, FILTER_NAMES)}")
        return names

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.max_chars and self.min_chars > self.max_chars:
            raise ValueError("min_chars is over max_chars, so nothing would be kept. Lower the one or raise the other.")
        return self


def anchor_cleaner(name: str, folder: Path) -> str:
    """A module that lies in the folder becomes a file's absolute path, so that any process finds it."""
    module, _, function = name.rpartition(":")
    if module.endswith(".py"):
        return f"{folder / os.path.expanduser(module)}:{function}"  # noqa: PTH111 (never raises)
    file = folder / f"{module.replace('.', '/')}.py"
    return f"{file}:{function}" if module and os.path.isfile(file) else name  # noqa: PTH113 (never raises)
