import shutil

import pytest
import torch

from lmkiln.runtime.errors import KilnError
from lmkiln.training.distributed import Ranks
from lmkiln.training.loop import Stopped

pytestmark = pytest.mark.long


def assert_same_run(one, other):
    for name in ("loss", "gradient_norm", "interim_holdout_loss"):
        assert [step for step, _ in one.curve(name)] == [step for step, _ in other.curve(name)]
        assert one.values(name) == pytest.approx(other.values(name), rel=2e-3)
    assert one.weights.keys() == other.weights.keys()
    assert all((weight - other.weights[name]).norm() <= 0.02 * weight.norm() for name, weight in one.weights.items())


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_a_run_moves_from_one_rank_to_two_and_back_with_uneven_batches(train, train_in_child, make_job, sharding):
    settings = {"train.batch_size": 7, "train.micro_batch_tokens": 50, "train.checkpoint_every": 3}
    job = make_job(settings)
    with pytest.raises(Stopped):
        train(job=job, stop_at=3)
    two = job.model_copy(update={"execution": job.execution.model_copy(update={"processes": 2, "sharding": sharding})})
    together, alone = train_in_child(job=two), train(settings)
    assert "2 x CPU" in together.notes
    assert "checkpoint of step 3" in together.notes
    assert_same_run(together, alone)
    back = train(job=job)
    assert "checkpoint of step 6" in back.notes
    assert_same_run(back, alone)


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_two_ranks_give_one_ranks_run_when_one_has_no_rows(train, train_in_child, plain_text, sharding):
    tied = {"model.architecture": "llama", "model.config.tie_word_embeddings": True, "train.optimizer": "adamw"}
    settings = plain_text | tied | {"train.batch_size": 1}
    assert_same_run(train_in_child(settings | {"train.processes": 2, "train.sharding": sharding}), train(settings))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_two_compiled_ranks_that_recompute_activations_give_one_ranks_run(train, train_in_child, plain_text, sharding):
    speed = {"processes": 2, "sharding": sharding, "compile": True, "activation_checkpointing": True}
    together = train_in_child(plain_text | {f"train.{name}": value for name, value in speed.items()})
    assert_same_run(together, train(plain_text))


def test_two_ranks_train_a_model_with_weights_that_text_never_reaches(train, train_in_child, plain_text):
    settings = plain_text | {"model.architecture": "gpt2", "model.config.add_cross_attention": True}
    together, alone = train_in_child(settings | {"train.processes": 2}), train(settings)
    assert any("crossattention" in name for name in alone.weights)
    assert together.values("loss") == pytest.approx(alone.values("loss"), rel=2e-3)


def test_the_variables_of_another_launcher_change_nothing(train, train_in_child, monkeypatch):
    alone = train()
    theirs = {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1", "PMI_SIZE": "4", "ACCELERATE_TORCH_DEVICE": "cuda"}
    for name, value in theirs.items():
        monkeypatch.setenv(name, value)
    assert_same_run(train_in_child(), alone)


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "99")
    for kind in ("cuda", "mps"):
        with pytest.raises(KilnError, match=r"train\.processes is 99, but torch sees"):
            Ranks(torch.device(kind))


def test_threads_keep_to_a_containers_quota(train_in_child, monkeypatch):
    # loky reads this limit where it reads the cgroup's, which a test cannot set.
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert "on CPU (1 thread)" in train_in_child().notes
