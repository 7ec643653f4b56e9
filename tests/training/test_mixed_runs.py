import json

import pytest
import torch

from lmkiln.pipeline.context import Context
from lmkiln.pipeline.graph import prepare
from lmkiln.recipe.loading import load_recipe
from lmkiln.training.loop import Stopped


@pytest.fixture
def mixed_job(make_job, plain_text, training_home):
    """Text and chats, as another job at each call."""
    chats = [{"prompt": f"What follows n{n}?", "completion": f"n{n + 1} " * (1 + n % 7)} for n in range(200)]
    (training_home / "asking.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    parts = {
        "text": {"source": plain_text["data.source"], "weight": 2},
        "chats": {"source": str(training_home / "asking.jsonl")},
    }
    tokenizer = {"vocab_size": 300, "chat_template": "chatml"}
    data = prepare(Context(), load_recipe([], {"name": "m", "data.mix": parts, "tokenizer": tokenizer}))

    def make(processes):
        job = make_job(plain_text | {"train.batch_size": 6, "train.checkpoint_every": 1, "train.processes": processes})
        return job.model_copy(update={"tokens": (data.tokens.stage, data.tokens.key), "tokenizer": data.tokenizer.path})

    return make


def assert_identical(one, other):
    assert one.curve("loss") == other.curve("loss") and one.counts["tokens_by_part"] == other.counts["tokens_by_part"]
    assert all(torch.equal(weight, other.weights[name]) for name, weight in one.weights.items())


def test_a_mixed_run_resumes_exactly(train, mixed_job):
    with pytest.raises(Stopped):
        train(job=(job := mixed_job(1)), stop_at=3)
    assert_identical(train(job=job), train(job=mixed_job(1)))


@pytest.mark.long
def test_a_mixed_run_resumes_exactly_on_two_ranks(train, train_in_child, mixed_job):
    class Interrupted(Exception):
        pass

    def interrupt(event):
        if event["kind"] == "point" and event["step"] >= 3:
            raise Interrupted

    with pytest.raises(Interrupted):
        train_in_child(job=(job := mixed_job(2)), listen=interrupt)
    resumed = train_in_child(job=job)
    assert "Resuming" in resumed.notes
    assert_identical(resumed, train_in_child(job=mixed_job(2)))
    assert resumed.values("loss") == pytest.approx(train(job=mixed_job(1)).values("loss"), rel=1e-4)
