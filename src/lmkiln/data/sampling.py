"""The one way in which rows are sampled: by their lowest hashes, so neither their order nor other rows matter."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from lmkiln.data.arrays import as_numpy


def lowest_hashes(
    batches: Iterable[pa.RecordBatch], count: int, trim: Callable[[pa.RecordBatch], pa.RecordBatch] = lambda rows: rows
) -> pa.RecordBatch | None:
    """In the order of their hashes, or None if there are no rows. `trim` may cut the sample further as it grows."""
    lowest = None
    for rows in filter(len, batches):
        if lowest is not None:
            rivals = rows.filter(as_numpy(rows["hash"]) < lowest["hash"][-1].as_py()) if len(lowest) == count else rows
            rows = pa.concat_batches([lowest, rivals])
        lowest = trim(rows.take(np.argsort(as_numpy(rows["hash"]), kind="stable")[:count]))
    return lowest
