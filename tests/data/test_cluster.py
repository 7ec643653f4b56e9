# ruff: noqa: F811 (fixtures are named again as arguments)

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import dask
import pytest
from distributed import Client

from lmkiln.data.cluster import pack_job
from lmkiln.data.documents import Part
from lmkiln.data.executor import on_cluster
from lmkiln.data.tokenizing import tokenize_shard
from lmkiln.runtime.addresses import free_port
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import resolve_repo
from lmkiln.store.opening import open_store
from lmkiln.tokenizer.stages import imported_tokenizer
from tests.s3_stand_in import bucket, s3  # noqa: F401 (fixtures)

ONLY_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
# It notes who calls it. In the worker that is to be killed, it stops in the middle of a shard.
CLEANER = """
import itertools, os, pathlib, time
calls = itertools.count()
def fix(text):
    if next(calls) == 20:
        pathlib.Path(__file__).with_name(f"{os.getpid()}.pid").touch()
        if "DOOMED" in os.environ:
            time.sleep(600)
    return text.upper()
"""


@dataclass
class Cluster:
    address: str
    aws: dict
    folder: Path

    @contextmanager
    def running(self, name, *arguments, **environment):
        """Each process has a home of its own, as on another machine, and knows of no store."""
        home = self.folder / name
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("AWS_", "LMKILN_"))}
        settings = (
            inherited | self.aws | environment | {"LMKILN_HOME": str(home), "DASK_TEMPORARY_DIRECTORY": str(home)}
        )
        with subprocess.Popen([sys.executable, "-m", "dask", *arguments, *ONLY_LOOPBACK], env=settings) as process:
            try:
                yield process
            finally:
                process.kill()

    def worker(self, name, **environment):
        return self.running(name, "worker", self.address, "--no-nanny", "--nthreads", "1", **environment)

    def wait_for_workers(self, count):
        with Client(self.address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(count, timeout=120)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3):
    port = free_port()
    cluster = Cluster(f"tcp://127.0.0.1:{port}", s3.environment, tmp_path_factory.mktemp("dask"))
    with cluster.running("scheduler", "scheduler", "--port", str(port)), cluster.worker("first") as cluster.first:
        cluster.wait_for_workers(1)
        yield cluster


@pytest.fixture
def corpus(tmp_path, sentences, monkeypatch):
    """Eight shards, with duplicates among them."""
    monkeypatch.setattr("lmkiln.data.shards.BUCKET_BYTES", 1)
    (folder := tmp_path / "corpus").mkdir()
    for number in range(8):
        rows = [*sentences(60, seed=number), *sentences(5, seed=99)]
        (folder / f"{number}.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    return folder


def files_of(prepared):
    stages = (prepared.documents, prepared.tokens)
    folders = [artifact.path for stage in stages for artifact in (stage, *stage.parts)]
    return [{path.name: path.read_bytes() for path in folder.iterdir()} for folder in folders]


def wait_until(is_met, run):
    deadline = time.monotonic() + 120
    while not is_met():
        assert time.monotonic() < deadline
        assert not run.done(), run.result()
        time.sleep(0.05)


def own_tokenizer(artifact):
    return imported_tokenizer(resolve_repo(str(artifact.path)), [])


def test_two_workers_give_the_bytes_of_a_local_run_though_one_is_killed_midway(
    cluster, corpus, prepare, llama_like, tmp_path, monkeypatch
):
    (tmp_path / "mine.py").write_text(CLEANER)
    settings = {"data.clean": f"{tmp_path}/mine.py:fix", "data.dedup": "near"}

    def prepare_on_the_cluster():
        with on_cluster(cluster.address):
            return files_of(prepare(corpus, settings, own_tokenizer(llama_like)))

    with ThreadPoolExecutor(1) as pool, cluster.worker("second", DOOMED="1") as doomed:
        cluster.wait_for_workers(2)
        run = pool.submit(prepare_on_the_cluster)
        wait_until((tmp_path / f"{doomed.pid}.pid").exists, run)
        doomed.kill()
        remote = run.result(timeout=240)
    assert {int(path.stem) for path in tmp_path.glob("*.pid")} == {doomed.pid, cluster.first.pid}

    monkeypatch.setenv("LMKILN_HOME", str(tmp_path / "alone"))
    local = prepare(corpus, settings, llama_like)
    assert local.dropped() == {"near duplicate": 35}
    assert len(remote) == 18
    assert remote == files_of(local)


def test_workers_need_no_shared_disk_when_the_data_and_the_store_are_in_a_bucket(
    cluster, bucket, corpus, prepare, llama_like, monkeypatch
):
    for path in sorted(corpus.iterdir())[2:]:
        path.unlink()
    for path in corpus.iterdir():
        bucket.put_object(Key=f"corpus/{path.name}", Body=path.read_bytes())
    local = files_of(prepare(corpus, {"data.dedup": "exact"}, llama_like))

    monkeypatch.setenv("LMKILN_STORE", f"s3://{bucket.name}/store")
    with on_cluster(cluster.address):
        remote = prepare(
            Path(), {"data.source": f"s3://{bucket.name}/corpus", "data.dedup": "exact"}, own_tokenizer(llama_like)
        )
        assert files_of(remote) == local
    fetched = {path.read_bytes() for path in (cluster.folder / "first").rglob("*") if path.is_file()}
    assert {path.read_bytes() for path in corpus.iterdir()} <= fetched
    assert {(part.path / "train.ids").read_bytes() for part in remote.tokens.parts} <= fetched


def test_one_setting_sends_a_command_to_the_cluster_and_a_mistake_comes_back_as_it_would_locally(cluster, tmp_path):
    (tmp_path / "mine.py").write_text("import os\ndef fix(text): return 1 // (text != 'bad') * str(os.getpid())")
    (tmp_path / "recipe.yaml").write_text("{name: t, data: {source: rows.txt, document: line, clean: 'mine:fix'}}")
    command = [Path(sys.executable).with_name("lmkiln"), "inspect", "recipe.yaml", f"data.cluster={cluster.address}"]

    def inspect(rows):
        (tmp_path / "rows.txt").write_text(rows)
        return subprocess.run([*command, "--json"], cwd=tmp_path, capture_output=True, text=True, timeout=240)

    assert json.loads(inspect("good\n").stdout)["text"] == str(cluster.first.pid)
    failed = inspect("good\nbad\n")
    assert "rows.txt, line 2: your cleaner fix failed. ZeroDivisionError" in failed.stderr
    assert "Traceback" not in failed.stderr


def test_a_cluster_that_does_not_answer_is_named_and_a_cached_run_never_asks_it(prepare, sentences):
    with socket.socket() as closed, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        closed.bind(("127.0.0.1", 0))
        prepare(sentences(9)).views()
        with on_cluster(f"127.0.0.1:{closed.getsockname()[1]}"):
            assert prepare(sentences(9)).documents.cached
            with pytest.raises(KilnError, match=r"no Dask scheduler answers at 127\.0\.0\.1"):
                prepare(sentences(10)).views()


def test_a_worker_refuses_what_it_would_get_wrong(prepare, sentences, llama_like, tmp_path):
    prepared = prepare(sentences(9), tokenizer=own_tokenizer(llama_like))
    call = (Part(prepared.documents.parts[0]), prepared.tokenizer, prepared.prompt_format, 0)
    errand = pack_job(open_store(), tmp_path, tokenize_shard, call)
    with pytest.raises(KilnError, match="does not see this run's store"):
        replace(errand, witness=tmp_path / "elsewhere")()
    with pytest.raises(KilnError, match="another version of lmkiln"):
        pack_job(open_store(), tmp_path, replace(tokenize_shard, version=0), call)()
    (call[0].shard.path / "rows.arrow").write_bytes(b"cut")
    with pytest.raises(KilnError, match="missing or damaged"):
        errand()


def test_losing_the_scheduler_ends_the_run_with_an_explanation(cluster, prepare, sentences, caplog):
    caplog.set_level("INFO", "lmkiln")
    port = free_port()

    def prepare_on_the_cluster():
        with on_cluster(f"127.0.0.1:{port}"):
            return prepare(sentences(9), tokenizer=None).documents

    with ThreadPoolExecutor(1) as pool, cluster.running("lone", "scheduler", "--port", str(port)) as scheduler:
        run = pool.submit(prepare_on_the_cluster)
        wait_until(lambda: "has no workers yet" in caplog.text, run)
        scheduler.kill()
        with pytest.raises(KilnError, match="Finished shards are kept"):
            run.result(timeout=120)
