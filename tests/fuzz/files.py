"""Pickles, .pt files, archives and tables. No example or inserted word names a function that acts on the machine."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
import zipfile
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tiktoken
import torch
from fsspec.compression import compr

from lmkiln.data.readers.reading import ReadReport, describe_reading, read_shard
from lmkiln.data.shards import plan_shards
from lmkiln.recipe.data import Origin, Reading
from lmkiln.sources.resolving import resolve_source
from lmkiln.tokenizer.importers.sidecars import Sidecars
from lmkiln.tokenizer.importers.tiktoken_files import import_pickle
from tests.fuzz.mutations import SCALARS, spoil_bytes, spoil_tree

ROWS = [{"text": f'Row {number}, "é"', "score": number / 2, "meta": {"id": number}} for number in range(4)]
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}
CHAT = {"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Yes"}]}
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
# Opcodes that build containers, call what is on the stack, or announce a huge length or memo index.
PICKLE_WORDS = [
    *(bytes([code]) for code in b"().012NRabest]}\x81\x85\x86\x8f\x90\x91\x92\x93\x94"),
    *(bytes([code]) + b"\xff\xff\xff\x07" for code in b"BTXjr\x8b"),
    *(bytes([code]) + (1 << 33).to_bytes(8, "little") for code in b"\x8d\x8e\x95\x96"),
    *(b"cfractions\nFraction\n", b"h\x01", b"q\x01", b"p99999999\n", b"J\xff\xff\xff\x7f", b"2\x86"),
]
TABLE_WORDS = [
    *(bytes([byte]) for byte in b'[]{}",;:\\\t\r\n\0\xff'),
    b"\\ud800",
    b"NaN",
    b"1e999",
    b"9",
    b'{"a":',
    b"\xff\xfe",
]
PLAIN = [value for value in SCALARS if not isinstance(value, bytes) and not hasattr(value, "year")]


def _reading(rng, path, data, link=""):
    path.write_bytes(data)
    reading, scores = Reading(on_error=rng.choice(["stop", "skip"])), rng.choice([[], [], ["score"]])

    def read():
        report = ReadReport()
        for shard in plan_shards(resolve_source(Origin(source=f"{link}{path}")), reading):
            for rows in read_shard(shard, reading, scores, scores, report):
                rows.text.validate(full=True)
        "\n".join(describe_reading(report.counts())).encode()

    return read


def _zip(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return buffer.getvalue()


def _tar(members, format):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=format) as archive:
        for name, data in members.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
        end = archive.offset + 2 * tarfile.BLOCKSIZE
    return buffer.getvalue()[:end]


def _spoil_tar_header(rng, data):
    """With a right checksum, so that the reader believes it."""
    at = rng.choice([at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"])
    header = bytearray(data[at : at + 512])
    sizes = [b"77777777777\0", b"-0000001000\0", b"\x80" + bytes(5) + b"\xff" * 6, b"\xff" * 12, b"00000000001\0"]
    for _ in range(rng.choice([1, 2])):
        kind = bytes([rng.choice(b"1235LKSxgX")])
        start, new = rng.choice([(124, rng.choice(sizes)), (156, kind), (rng.randrange(500), rng.randbytes(4))])
        header[start : start + len(new)] = new
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    return data[:at] + header + data[at + 512 :]


def _zstd(data):
    with compr["zstd"](buffer := io.BytesIO(), mode="wb") as stream:
        stream.write(data)
    return buffer.getvalue()


def archives(rng, folder):
    names = ["a.jsonl", "../up.jsonl", "/root.jsonl", "é" * 80 + ".jsonl", "b/[c].jsonl"]
    members = dict.fromkeys(rng.sample(names, 2), LINES)
    if rng.random() < 0.3:
        members["inner.zip"] = spoil_bytes(rng, _zip({"in.jsonl": LINES}, zipfile.ZIP_DEFLATED))
    if rng.random() < 0.5:
        method = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
        kind, data = "zip", spoil_bytes(rng, _zip(members, method))
    else:
        kind, data = "tar", _tar(members, rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
        data = rng.choice([spoil_bytes, _spoil_tar_header, lambda rng, data: data])(rng, data)
    packers = {
        ".gz": gzip.compress,
        ".xz": lambda data: lzma.compress(data, preset=0),
        ".bz2": bz2.compress,
        ".zst": _zstd,
    }
    if suffix := rng.choice(["", "", "", *packers]):
        data = packers[suffix](data)
        data = spoil_bytes(rng, data) if rng.random() < 0.4 else data
    return _reading(rng, folder / f"data.{kind}{suffix}", data, rng.choice(["", "", f"{kind}://**::"]))


def torch_files(rng, folder):
    odd = [
        torch.tensor(1.0),
        torch.zeros(4, 2),
        torch.zeros(0),
        torch.zeros(4).to_sparse(),
        torch.zeros(4, device="meta"),
    ]
    odd += [torch.zeros(1).expand(10**10), torch.zeros(10**10, 0), torch.zeros(4, dtype=torch.complex64), (1, 2), {1}]
    odd += [np.array(["a", "b"]), np.array([None, "b"]), np.str_("a"), np.zeros(4, "i4,f4"), np.zeros((10**10, 0))]
    odd += [torch.zeros(4).untyped_storage(), torch.float32, np.dtype("f4"), np.zeros(4, "M8[s]"), np.ndarray]
    (circle := []).append(circle)
    odd += [circle, _doubled([], 60), _doubled({}, 60)]
    content = rng.choice([COLUMNS | {"score": torch.arange(4.0), "names": np.array(["a"])}, ROWS, [CHAT]])
    way, is_zip = rng.random(), rng.random() < 0.8
    content = spoil_tree(rng, content, [*SCALARS, *odd, *odd]) if way < 0.5 else content
    torch.save(content, buffer := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    data = buffer.getvalue()
    if 0.5 <= way < 0.85 and is_zip:
        members = {name: archive.read(name) for archive in [zipfile.ZipFile(buffer)] for name in archive.namelist()}
        members["archive/data.pkl"] = spoil_bytes(rng, members["archive/data.pkl"], PICKLE_WORDS)
        data = _zip(members)
    elif way >= 0.5:
        data = spoil_bytes(rng, data, PICKLE_WORDS)
    return _reading(rng, folder / "data.pt", data)


def _doubled(value, times):
    """A few bytes in a pickle, and 2**times values to whoever walks it."""
    for _ in range(times):
        value = [value, value] if isinstance(value, list) else {"a": value, "b": value}
    return value


@cache
def _encoding():
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"ab": 256, b"abc": 257}
    return tiktoken.Encoding("t", pat_str=r" ?\p{L}+|\s+|.", mergeable_ranks=ranks, special_tokens={"<|bos|>": 258})


class _WithState:
    def __init__(self, state):
        self.state = state

    def __reduce__(self):
        return tiktoken.Encoding, (), self.state


def tokenizer_pickles(rng, folder):
    if rng.random() < 0.6:
        data = spoil_bytes(rng, pickle.dumps(_encoding(), rng.choice([2, 4, 4, 5])), PICKLE_WORDS)
    else:
        scalars, keys = (
            [*SCALARS, 257, 300, 2**24 - 1, "(", "a*"],
            ("", "a", "\ud800", "<|bos|>", b"", b"xyz", b"a" * 5000),
        )
        data = pickle.dumps(_WithState(spoil_tree(rng, _encoding().__getstate__(), scalars, keys)))
    (folder / "tokenizer.pkl").write_bytes(data)
    return lambda: import_pickle(folder / "tokenizer.pkl", Sidecars()).definition.build()


def tables(rng, folder):
    rows = rng.choice([ROWS, ROWS, [CHAT]])
    suffix = rng.choice(["csv", "tsv", "json", "jsonl", "parquet", "arrow"])
    if suffix in ("csv", "tsv"):
        data = b'text,score\r\n"A, ""b""\nc",1.5\r\nd,"2,5"\r\n'.replace(b",", b"\t" if suffix == "tsv" else b",")
    elif suffix in ("json", "jsonl"):
        tree = rng.choice([rows, {"annotations": rows}, COLUMNS]) if suffix == "json" else rows
        spoilt = spoil_tree(rng, tree, PLAIN, ("text", "score", "role", "content"))
        records = spoilt if suffix == "jsonl" and isinstance(spoilt, list) else [spoilt]
        data = "".join(json.dumps(record, skipkeys=True) + "\n" for record in records).encode()
        if rng.random() < 0.5:
            return _reading(rng, folder / f"data.{suffix}", data)
    else:
        table, buffer = pa.Table.from_pylist(rows), io.BytesIO()
        with (pq.ParquetWriter if suffix == "parquet" else pa.ipc.new_file)(buffer, table.schema) as writer:
            writer.write_table(table)
        data = buffer.getvalue()
    return _reading(rng, folder / f"data.{suffix}", spoil_bytes(rng, data, TABLE_WORDS))
