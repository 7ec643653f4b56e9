import threading
from dataclasses import dataclass

import pytest

from lmkiln.corpus.fan_out import batch_done, map_shards
from lmkiln.progress import showing_progress
from lmkiln.store.opening import open_store
from lmkiln.store.stage import stage


@dataclass(frozen=True)
class Shard:
    size: int


@stage("endless", version=1)
def endless(shard, *, out):
    batch_done(shard.size // 2)
    for _ in range(3000):
        threading.Event().wait(0.01)
        batch_done(0)
    return {}


def test_one_large_shard_shows_progress_and_stops_on_an_interrupt():
    def interrupt_halfway(work):
        if work.fraction == 0.5 and not work.closed:
            raise KeyboardInterrupt

    with showing_progress(interrupt_halfway), pytest.raises(KeyboardInterrupt):
        map_shards(endless, [(Shard(100),)], "Working")
    assert open_store().keys("endless") == []
