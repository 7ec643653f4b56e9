import subprocess
import sys

import pytest

from lmkiln.recipe.training import Execution
from lmkiln.runtime.addresses import free_port
from lmkiln.runtime.errors import KilnError
from lmkiln.store.opening import open_store
from lmkiln.training import hosts
from lmkiln.training.hosts import first_host, wait_for_first_host
from lmkiln.training.loop import Stopped
from tests.training.test_ranks import assert_same_run
from tests.training.test_resume import LAUNCH

pytestmark = pytest.mark.long


def two_hosts():
    return Execution(hosts=2, first_host=f"127.0.0.1:{free_port()}")


def test_one_launcher_at_a_time_is_the_first():
    execution = two_hosts()
    with first_host(execution) as one, first_host(execution) as other:
        assert (one, other) == (True, False)
    with first_host(execution) as later:
        assert later


def test_a_waiting_host_takes_a_result_that_appears_and_gives_up_in_the_end(monkeypatch):
    results = ["weights", None]
    assert wait_for_first_host(two_hosts(), results.pop) == "weights"
    monkeypatch.setattr(hosts, "SECONDS_TO_MEET", 0)
    with pytest.raises(KilnError, match="No host has begun"):
        wait_for_first_host(two_hosts(), lambda: None)


def test_hosts_with_empty_homes_resume_from_the_bucket(train, train_in_child, make_job, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("LMKILN_STORE", f"s3://{bucket.name}")
    job = make_job({"train.hosts": 2, "train.first_host": two_hosts().first_host, "train.checkpoint_every": 3})
    with pytest.raises(Stopped):
        train(job=job, stop_at=3)
    second = job.model_copy(update={"assists": True, "out": tmp_path / "unused"})
    monkeypatch.setenv("LMKILN_HOME", str(tmp_path / "second"))
    open_store().find(*job.tokens)
    with subprocess.Popen([sys.executable, "-c", LAUNCH, second.model_dump_json()]) as other:
        monkeypatch.setenv("LMKILN_HOME", str(tmp_path / "first"))
        open_store().find(*job.tokens)
        together = train_in_child(job=job)
    assert (other.returncode, second.out.exists()) == (0, False)
    assert "checkpoint of step 3" in together.notes
    assert_same_run(together, train({"train.checkpoint_every": 3}))


def test_the_first_host_says_so_when_another_is_killed(train_in_child, make_job, tmp_path):
    job = make_job({"train.hosts": 2, "train.first_host": two_hosts().first_host, "train.steps": 100_000})
    second = job.model_copy(update={"assists": True, "out": tmp_path / "unused"})
    with (
        subprocess.Popen([sys.executable, "-c", LAUNCH, second.model_dump_json()]) as other,
        pytest.raises(KilnError, match=r"^Another host has stopped"),
    ):
        train_in_child(job=job, listen=lambda event: event["kind"] == "point" and other.kill())
