import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import GPT2Config

from lmkiln.data.batching import TrainingSet
from lmkiln.data.tokens import TokenFiles, open_tokens
from lmkiln.models.architectures import config_values, matrix_parameters
from lmkiln.models.building import new_model
from lmkiln.models.parameters import flops_per_token
from lmkiln.recipe.model import Shape
from lmkiln.recipe.training import TrainConfig
from lmkiln.runtime.errors import KilnError
from lmkiln.store.opening import open_store
from lmkiln.training.plan import make_plan
from lmkiln.training.stage import TrainingInputs, trained_weights

SILENT = {"model": None, "model.config": None, "train.steps": None, "train.batch_size": None}
LAPTOP = SimpleNamespace(usual_flops=240e9, best_precision="bf16")
H100 = SimpleNamespace(usual_flops=400e12, best_precision="bf16")


class Corpus:
    prompted, vocab_size, feedback = False, 8192, "none"

    def __init__(self, size):
        self.stream_length = int(size)

    def __len__(self):
        return 1


def plan_for(make_job, size, hardware, overrides=None):
    return make_plan(make_job(SILENT | (overrides or {})), Corpus(size), hardware, print)


def tokens_of(plan):
    return plan.steps * plan.batch_size * plan.context_length


def test_the_default_depth_grows_with_the_corpus_and_the_device(make_job):
    depths = [plan_for(make_job, size, H100).depth for size in (3e5, 1e7, 1e8, 1e11)]
    assert depths == sorted(set(depths))
    assert plan_for(make_job, 1e11, LAPTOP).depth < depths[-1]


@pytest.mark.parametrize("size", [1e5, 1e7, 1e10])
@pytest.mark.parametrize("hardware", [LAPTOP, H100])
def test_the_default_horizon_is_at_most_four_epochs_and_half_an_hour(make_job, size, hardware):
    plan = plan_for(make_job, size, hardware)
    assert tokens_of(plan) <= 4.05 * size
    assert 6 * matrix_parameters(plan.depth, 8192) * tokens_of(plan) <= 1.01 * 1800 * hardware.usual_flops
    assert plan.steps >= 100


@pytest.mark.parametrize(("rows", "batch_size"), [(10, 4), (400, 8), (1536, 32), (100_000, 32)])
def test_fine_tuning_takes_smaller_steps_through_a_little_data(make_job, tmp_path, rows, batch_size):
    GPT2Config(n_positions=100).save_pretrained(tmp_path)
    job = make_job(SILENT).model_copy(update={"initial_weights": tmp_path})
    plan = make_plan(job, Corpus(100 * rows), LAPTOP, print)
    assert (plan.batch_size, plan.steps) == (batch_size, -(-rows // batch_size))


def test_whatever_the_recipe_gives_stands(make_job):
    given = {"batch_size": 3, "optimizer": "adamw", "lr": 0.123, "weight_decay": 0, "warmup": 7, "schedule": "linear"}
    shape = {"model.depth": 3, "model.context_length": 100, "model.config": {"hidden_size": 96}, "train.epochs": 1.5}
    plan = plan_for(make_job, 30_000, LAPTOP, shape | {f"train.{key}": value for key, value in given.items()})
    assert {key: getattr(plan, key) for key in given} == given
    assert (plan.depth, plan.context_length, plan.config["hidden_size"], plan.steps) == (3, 100, 96, 150)


def test_the_parameter_count_of_the_rules_is_that_of_the_model():
    with torch.device("meta"):
        model = new_model("qwen3", config_values("qwen3", 6, 128, {}), 1000)
    assert flops_per_token(model, attended=0) == 6 * matrix_parameters(6, 1000)


@pytest.mark.parametrize(
    ("architecture", "config", "message"),
    [("lama", {}, "Did you mean llama"), ("llama", {"hiden_size": 8}, "Did you mean hidden_size")],
)
def test_a_wrong_architecture_or_key_gets_the_nearest_right_one(architecture, config, message):
    with pytest.raises(KilnError, match=message):
        config_values(architecture, 2, 64, config)


@pytest.fixture
def chat_plan(make_job, tmp_path):
    """For chats of which some have a question of this many words."""

    def plan(words, long_ones, positions=None, context_length=None, count=100):
        with (source := tmp_path / "chats.jsonl").open("w") as file:
            for number in range(count):
                question = " ".join(f"w{n * (number + 1) % 101}" for n in range(words if number < long_ones else 5))
                turns = [{"role": "user", "content": question}, {"role": "assistant", "content": f"a{number}"}]
                print(json.dumps({"messages": turns}), file=file)
        data = {"data": None, "data.source": str(source), "prompt": None, "tokenizer.kind": "whitespace"}
        job = make_job(SILENT | data | {"tokenizer.chat_template": "chatml", "model.context_length": context_length})
        if positions:
            GPT2Config(n_positions=positions).save_pretrained(tmp_path / "base")
            job = job.model_copy(update={"initial_weights": tmp_path / "base"})
        tokens = open_tokens(TokenFiles.of(open_store().find(*job.tokens)), "train")
        made = make_plan(job, tokens, LAPTOP, print)
        return made, TrainingSet(tokens, made.context_length)

    return plan


@pytest.mark.parametrize(
    ("words", "positions", "context_length"),
    [(20, None, 64), (20, 8192, 1024), (20, 512, 512), (1500, 8192, 2048), (1500, 1800, 1800), (3000, None, 4096)],
)
def test_the_default_context_holds_every_chat_with_its_answer(chat_plan, words, positions, context_length):
    plan, data = chat_plan(words, 85, positions)
    assert plan.context_length == context_length
    assert (data.step(0, len(data), 0).targets == data.tokens.end_id).any(axis=1).all()


@pytest.mark.parametrize(
    ("words", "positions", "message"),
    [(1500, 1024, "1,024 tokens that the model has positions for"), (9000, None, r"Set model.context_length=90\d\d")],
)
def test_chats_that_no_default_context_holds_stop_the_run(chat_plan, words, positions, message):
    with pytest.raises(KilnError, match=message):
        chat_plan(words, 5, positions)


def test_a_stray_chat_beyond_the_models_positions_is_cut_and_counted(chat_plan):
    plan, data = chat_plan(1500, 2, 1024, count=300)
    assert (plan.context_length, bool(data.too_long)) == (1024, True)


def test_a_context_that_was_asked_for_may_leave_a_few_chats_without_an_answer_but_not_many(chat_plan):
    _, data = chat_plan(200, 6, context_length=64)
    assert 0 < data.unanswered == (data.step(0, len(data), 0).lengths == 0).sum()
    with pytest.raises(KilnError, match="nothing to learn within the 64 tokens"):
        chat_plan(200, 85, context_length=64)


@pytest.mark.parametrize(
    ("longest", "pretrained", "shape", "precision", "is_kept"),
    [
        (1025, "base", {}, "auto", True),
        (1026, "base", {}, "auto", False),
        (1026, "base", {"context_length": 1024}, "auto", True),
        (2049, None, {}, "bf16", True),
        (2050, None, {}, "bf16", False),
        (10, None, {}, "fp16", False),
    ],
)
def test_only_runs_that_version_2_trained_otherwise_have_a_new_key(longest, pretrained, shape, precision, is_kept):
    tokens = SimpleNamespace(checksum="tokens", prompted=True, longest={"train": longest})
    inputs = TrainingInputs(tokens, "tokenizer", pretrained, Shape(**shape), TrainConfig(precision=precision))
    assert (inputs.key == replace(trained_weights, version=2).key(*inputs)) == is_kept
