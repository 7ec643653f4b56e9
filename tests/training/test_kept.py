"""Checkpoints in a shared store."""

import threading

import pytest

from lmkiln.store.opening import open_store
from lmkiln.training import checkpoint_store
from lmkiln.training.checkpoint_store import forget_checkpoints
from lmkiln.training.loop import Stopped
from tests.training.test_resume import assert_identical


@pytest.fixture
def job(make_job, bucket, monkeypatch):
    monkeypatch.setenv("LMKILN_STORE", f"s3://{bucket.name}")
    return make_job({"train.checkpoint_every": 1})


def steps_in(bucket):
    manifests = (each.key for each in bucket.objects.filter(Prefix="checkpoint/") if each.key.endswith(".json"))
    return [int(key.split("/")[1].partition("-")[2]) for key in manifests]


def is_checkpoint_upload(request):
    return request.method == "PUT" and request.path.endswith("state.safetensors")


def test_steps_go_on_while_an_upload_hangs_and_another_machine_resumes(job, train, s3, bucket, tmp_path, monkeypatch):
    steps_taken, began, keep = threading.Event(), threading.Event(), checkpoint_store.CheckpointStore.keep

    def hang(request):
        if is_checkpoint_upload(request):
            began.set()
            assert steps_taken.wait(60)

    def keep_and_tell(keeper, checkpoint):
        keep(keeper, checkpoint)
        assert began.wait(60)
        if checkpoint.key.endswith("5"):
            steps_taken.set()

    s3.fault = hang
    monkeypatch.setattr(checkpoint_store.CheckpointStore, "keep", keep_and_tell)
    with pytest.raises(Stopped):
        train(job=job, stop_at=5)
    assert steps_in(bucket) == [1, 5]
    monkeypatch.setenv("LMKILN_HOME", str(tmp_path / "empty"))
    open_store().find(*job.tokens)
    resumed = train(job=job)
    assert "Resuming from the checkpoint of step 5" in resumed.notes
    assert len(steps_in(bucket)) == 2
    forget_checkpoints(job.key)
    assert not [each for each in bucket.objects.all() if job.key in each.key]
    assert_identical(resumed, train({"train.checkpoint_every": 1}))


def test_an_outage_costs_no_training_and_the_next_run_uploads_what_was_left(job, train, s3, bucket):
    s3.fault = lambda request: 500 if is_checkpoint_upload(request) else None
    assert "A checkpoint is only on this machine" in train(job=job).notes
    assert steps_in(bucket) == []
    s3.fault = lambda request: None
    assert "checkpoint of step 7" in train(job=job).notes
    assert steps_in(bucket) == [7]
