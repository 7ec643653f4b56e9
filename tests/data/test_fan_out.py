import threading
from dataclasses import dataclass

import pytest

from lmkiln.data.executor import batch_done, map_shards
from lmkiln.runtime.progress import showing_progress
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


def test_many_files_are_read_in_processes_with_the_same_result(prepare, tmp_path, sentences, monkeypatch):
    (texts := tmp_path / "texts").mkdir()
    for number, sentence in enumerate(sentences(400)):
        (texts / f"{number}.txt").write_text(sentence, "utf-8")
    monkeypatch.setenv("LMKILN_STORE", str(tmp_path / "threads"))
    in_threads = prepare(texts).documents
    monkeypatch.setenv("LMKILN_STORE", str(tmp_path / "processes"))
    monkeypatch.setattr("lmkiln.data.preprocessing.MANY_FILES", 100)
    monkeypatch.setattr("lmkiln.data.executor.BYTES_WORTH_PROCESSES", 0)
    monkeypatch.delattr("lmkiln.data.executor._thread_pool")
    in_processes = prepare(texts).documents
    assert not in_processes.cached
    assert (in_processes.checksum, in_processes.counts) == (in_threads.checksum, in_threads.counts)
