import math
import shutil
import threading

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lmkiln.data.tokens import TokenFiles, open_tokens
from lmkiln.models.devices import Hardware
from lmkiln.pipeline.context import Context
from lmkiln.pipeline.graph import prepare
from lmkiln.pipeline.training import needs_reference, score_reference
from lmkiln.recipe.loading import load_recipe
from lmkiln.recipe.training import Execution, TrainConfig
from lmkiln.runtime.errors import KilnError
from lmkiln.store.opening import open_store
from lmkiln.store.stage import fingerprint
from lmkiln.training import reference, stage
from lmkiln.training.distributed import Ranks
from lmkiln.training.job import Events
from lmkiln.training.loop import Stopped
from lmkiln.training.plan import make_plan
from lmkiln.training.preferences import PARTNER_DISTANCE
from lmkiln.training.session import run_job
from lmkiln.training.trainer import Trainer
from tests.training.preference_data import marks, pairs, save_base, write
from tests.training.test_ranks import assert_same_run

ROWS = {"dpo": pairs, "kto": marks}


@pytest.fixture(scope="session")
def base(training_home):
    return save_base(training_home / "chat-base")


def in_this_process(job, listen):
    return run_job(job, Ranks(torch.device("cpu")), Events(None), threading.Event())


@pytest.fixture
def job_for(base, training_home, tmp_path, monkeypatch):
    """The job that the graph would launch, after the reference stage."""
    monkeypatch.setattr(reference, "launch", in_this_process)
    made = []

    def make(objective, overrides=None, rows=None):
        source = write(rows or ROWS[objective](120), training_home / f"{objective}.jsonl")
        settings = {"name": "x", "data.source": source, "model.pretrained": str(base), "data.holdout.fraction": 0.2}
        settings |= {"train.precision": "fp32", "train.device": "cpu", "train.lr": 3e-3, "train.batch_size": 7}
        spec = load_recipe([], settings | {"train.steps": 8} | (overrides or {}))
        data = prepare(Context(), spec)
        parts = data.tokens, data.tokenizer, data.inputs
        scores = score_reference.run(*parts, spec) if needs_reference(data.tokens, spec) else None
        inputs = stage.TrainingInputs.of(*parts[:2], data.inputs.model, spec, scores)
        options = stage.RuntimeOptions(spec.train.part(Execution), spec.sampling, print)
        made.append(stage._job(inputs, options, tmp_path / str(len(made))))
        return made[-1].model_copy(update={"key": f"{tmp_path.name}{len(made)}"})

    return make


def moved_trainer(job):
    """Away from the reference, since there every margin is zero."""
    ranks, tokens = Ranks(torch.device("cpu")), open_tokens(TokenFiles.of(open_store().find(*job.tokens)), "train")
    trainer = Trainer(job, make_plan(job, tokens, Hardware(ranks.device), print), tokens, ranks)
    for index in range(6):
        trainer.step(trainer.prepare(index))
    return trainer


def trl_trainer(objective, trainer, base, rows, tmp_path, **settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    peft = pytest.importorskip("peft")
    model, lora = AutoModelForCausalLM.from_pretrained(base), trainer.job.shape.lora
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    weights = {name.removeprefix("base_model.model."): each for name, each in model.named_parameters()}
    for name, weight in trainer.model.named_parameters():
        weights[name].data.copy_(weight)
    config = getattr(trl, f"{objective.upper()}Config")(
        tmp_path, use_cpu=True, bf16=False, activation_checkpointing=False, report_to="none", beta=0.3, **settings
    )
    data = datasets.Dataset.from_list(rows)
    peer = getattr(trl, f"{objective.upper()}Trainer")(
        model,
        None if lora else AutoModelForCausalLM.from_pretrained(base),
        config,
        train_dataset=data,
        eval_dataset=data,
        processing_class=AutoTokenizer.from_pretrained(base),
    )
    if lora and "ref" in model.peft_config:
        model.delete_adapter("ref")
    return peer, weights


@pytest.mark.parametrize("lora", [{}, {"model.lora.rank": 4, "train.lr": 0.03}], ids=["full", "lora"])
@pytest.mark.parametrize("objective", ROWS)
def test_losses_and_gradients_equal_trls(job_for, base, tmp_path, objective, lora):
    """TRL reads the same rows itself, and takes them in one batch. Here they are in many micro-batches."""
    rows, held_out = ROWS[objective](13), write(ROWS[objective](40, seed=1), tmp_path / "held-out.jsonl")
    settings = {"data.holdout.fraction": None, "data.holdout.source": held_out, "train.beta": 0.3}
    trainer = moved_trainer(
        job_for(objective, settings | lora | {"train.batch_size": 13, "train.micro_batch_tokens": 90}, rows)
    )
    work = trainer.prepare(6)
    loss = trainer._accumulate_gradients(work, lambda share: None)
    assert len(work.batches) > 2

    theirs = {}
    if objective == "kto":
        # TRL gives each prompt the answer of the row before it, and takes the labels' weights as settings.
        rows = [rows[-place * round(PARTNER_DISTANCE * 13) % 13] for place in range(13)]
        theirs = {"desirable_weight": 13 / 2 / 8, "undesirable_weight": 13 / 2 / 5, "per_device_train_batch_size": 13}
        assert work.preferences.with_kl(trainer.forward).kl > 0.05
    peer, weights = trl_trainer(objective, trainer, base, rows, tmp_path, **theirs)
    expected = peer.compute_loss(peer.model.train(), peer.data_collator(list(peer.eval_dataset)))
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    assert abs(loss - {"dpo": math.log(2), "kto": 0.5}[objective]) > 0.05
    trained = {name: weight.grad for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    ours, exact = (
        torch.cat([each.flatten() for each in all_])
        for all_ in (trained.values(), [weights[name].grad for name in trained])
    )
    assert (ours - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.parametrize("objective", ROWS)
def test_preferences_are_learned_and_neither_a_stop_nor_the_micro_batch_changes_that(train, job_for, objective):
    settings = {"train.checkpoint_every": 3}
    whole, job = train(job=job_for(objective, settings)), job_for(objective, settings)
    assert whole.values("loss")[0] == pytest.approx(
        {"dpo": math.log(2), "kto": 0.5}[objective], abs=0.2 * (objective == "kto") + 1e-5
    )
    assert whole.values("interim_preference_accuracy")[-1] > 0.85
    with pytest.raises(Stopped):
        train(job=job, stop_at=3)
    resumed = train(job=job)
    assert "checkpoint of step 3" in resumed.notes
    assert all(torch.equal(weight, resumed.weights[name]) for name, weight in whole.weights.items())
    assert_same_run(train(job=job_for(objective, {"train.micro_batch_tokens": 1})), whole)


@pytest.mark.long
@pytest.mark.parametrize(("objective", "sharding"), [("dpo", "ddp"), ("kto", "fsdp")])
def test_two_ranks_give_one_ranks_reference_and_run(train, train_in_child, job_for, monkeypatch, objective, sharding):
    alone = train(job=(job := job_for(objective)))
    scores = np.load((folder := open_store().find("reference", job.reference).path) / "train.npy")
    shutil.rmtree(folder)
    monkeypatch.setattr(reference, "launch", stage.launch)
    job = job_for(objective, {"train.processes": 2, "train.sharding": sharding, "train.micro_batch_tokens": 60})
    np.testing.assert_allclose(
        np.load(open_store().find("reference", job.reference).path / "train.npy"), scores, rtol=1e-5
    )
    assert_same_run(train_in_child(job=job), alone)


@pytest.mark.parametrize("lora", [{}, {"model.lora.rank": 4}], ids=["full", "lora"])
def test_small_changes_outlive_the_bases_16_bits(train, job_for, base, tmp_path, lora):
    """Its weights are as large as SmolLM2's, and so as coarse. The same base in fp32 shows what was learned."""
    model, changes = AutoModelForCausalLM.from_pretrained(base), []
    start = {name: torch.randn_like(each).mul(0.2).bfloat16().float() for name, each in model.state_dict().items()}
    for dtype in (torch.float32, torch.bfloat16):
        model.load_state_dict(start)
        model.to(dtype).save_pretrained(folder := shutil.copytree(base, tmp_path / str(dtype)))
        settings = {"model.pretrained": str(folder), "train.lr": 1e-4 if lora else 2e-5, "train.evaluate_every": 8}
        weights = train(job=job_for("dpo", settings | lora)).weights
        assert {each.dtype for each in weights.values()} == {dtype}
        changes.append(torch.cat([(weights[name] - each).flatten() for name, each in start.items()]))
    learned, kept = changes
    before = torch.cat([each.flatten() for each in start.values()])
    nearest = (before + learned).bfloat16() - before
    assert nearest @ learned < 0.4 * learned @ learned
    assert float(kept @ learned) == pytest.approx(float(learned @ learned), rel=0.2)


def test_the_reference_serves_any_rate_and_scores_only_the_rows_that_a_short_run_takes(job_for):
    whole = {"train.steps": None}
    keys = {
        job_for("dpo", whole | each).reference for each in ({}, {"train.lr": 1, "train.beta": 1, "train.epochs": 2})
    }
    assert len(keys) == 1
    short = open_store().find("reference", job_for("dpo", {"train.steps": 2}).reference)
    assert np.isfinite(np.load(short.path / "train.npy")).sum() == 2 * 7 * 2


def test_a_run_of_minutes_takes_no_row_that_the_reference_had_no_time_for(train, job_for, monkeypatch):
    monkeypatch.setattr("lmkiln.training.preferences.SHARE_OF_MINUTES", 0)
    monkeypatch.setattr("lmkiln.training.session.steps_in", lambda *_: 1000)
    assert train(job=job_for("dpo", {"train.steps": None, "train.minutes": 1})).counts["steps"] == 64 // 7


@pytest.mark.parametrize("objective", ROWS)
def test_next_token_trains_as_if_the_bad_answers_were_not_there(train, job_for, tmp_path, objective):
    def run(convert):
        held_out = write(convert(ROWS[objective](30, seed=1)), tmp_path / "held-out.jsonl")
        settings = {"train.objective": "next_token", "data.holdout.fraction": None, "data.holdout.source": held_out}
        return train(job=job_for(objective, settings, convert(ROWS[objective](60))))

    def good(rows):
        return [
            {"messages": row["prompt"] + row.get("chosen", row.get("completion"))}
            for row in rows
            if row.get("label", True)
        ]

    mixed, plain = run(list), run(good)
    assert_same_run(mixed, plain)
    assert {"dpo": "60 rejected answers", "kto": "20 chats with the label false"}[objective] in mixed.notes


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        (pairs(60), {"train.objective": "kto"}, "this data has pairs.*\n.*to train with dpo"),
        (pairs(60), {"train.objective": "DPO"}, "Choose from next_token, dpo, kto"),
        (pairs(60), {"train.objective": "next_token", "train.beta": 0.2}, "train.beta is set"),
        (pairs(60), {"model.pretrained": None, "tokenizer.chat_template": "chatml"}, "Set model.pretrained"),
        ([row | {"label": False} for row in marks(60)], {}, "nothing shows what to prefer"),
    ],
)
def test_an_objective_that_does_not_fit_stops_the_run_before_training(job_for, rows, overrides, message):
    with pytest.raises(KilnError, match=message):
        job_for("dpo", overrides, rows)


def test_a_recipe_without_an_objective_keeps_its_key():
    assert not {"objective", "beta"} & fingerprint(TrainConfig()).keys()
    assert fingerprint(TrainConfig(beta=0.2))["beta"] == 0.2
