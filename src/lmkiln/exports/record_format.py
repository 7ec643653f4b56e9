"""Writes TFRecord files of tf.train.Example, each with the one int64 feature `text`, without TensorFlow."""

import struct
from functools import cache
from typing import BinaryIO

import google_crc32c
import numpy as np
import pyarrow as pa

from lmkiln.corpus.arrays import join_runs


def write_records(file: BinaryIO, rows: np.ndarray, vocab_size: int) -> None:
    numbers = _varints(vocab_size).take(rows.ravel())
    for packed in join_runs(numbers, np.arange(0, rows.size, rows.shape[1])).to_pylist():
        example = _example(packed)
        length = struct.pack("<Q", len(example))
        file.write(b"".join([length, _masked_crc(length), example, _masked_crc(example)]))


def _example(packed_numbers: bytes) -> bytes:
    int64_list = _field(1, packed_numbers)
    feature = _field(3, int64_list)
    features = _field(1, _field(1, b"text") + _field(2, feature))
    return _field(1, features)


def _field(number: int, content: bytes) -> bytes:
    """A protocol buffer's length-delimited field."""
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


@cache
def _varints(count: int) -> pa.Array:
    return pa.array([_varint(value) for value in range(count)], pa.large_binary())


def _masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
