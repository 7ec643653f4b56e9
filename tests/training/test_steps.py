import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from lmkiln.data.tokens import TokenFiles, open_tokens
from lmkiln.models.devices import Hardware
from lmkiln.runtime.errors import KilnError
from lmkiln.store.opening import open_store
from lmkiln.training import optimizer
from lmkiln.training import optimizer as muon
from lmkiln.training.checkpoint_store import checkpoint_keys
from lmkiln.training.distributed import Ranks
from lmkiln.training.plan import make_plan
from lmkiln.training.trainer import Trainer

ADAMW = {"train.optimizer": "adamw", "train.lr": 3e-3}


def trainer_for(job):
    ranks, tokens = Ranks(torch.device("cpu")), open_tokens(TokenFiles.of(open_store().find(*job.tokens)), "train")
    return Trainer(job, make_plan(job, tokens, Hardware(ranks.device), print), tokens, ranks)


@pytest.mark.parametrize("tied", [False, True])
def test_steps_equal_those_of_a_textbook_loop_over_padded_batches(make_job, tied):
    settings = {"model.architecture": "gpt2", "model.config.tie_word_embeddings": tied, "train.micro_batch_tokens": 64}
    schedule = {"train.schedule": "linear", "train.warmup": 0, "train.weight_decay": 0.5, "train.clip": 0.3}
    trainer = trainer_for(make_job(ADAMW | settings | schedule))
    model = AutoModelForCausalLM.from_config(copy.deepcopy(trainer.model.config), attn_implementation="eager")
    model.load_state_dict(trainer.model.state_dict())
    decayed = [weight for name, weight in model.named_parameters() if weight.ndim == 2 and ".h." in name]
    rest = [weight for name, weight in model.named_parameters() if not (weight.ndim == 2 and ".h." in name)]
    groups = [{"params": decayed, "weight_decay": 0.5}, {"params": rest, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, 3e-3, trainer.optimizer.defaults["betas"])
    rates = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=8)
    for index in range(8):
        examples = trainer.data.step(index, 16, seed=0)
        logits = model(torch.tensor(examples.inputs).clamp_min(0).long()).logits
        loss = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(examples.targets).long(), ignore_index=-1)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        rates.step()
        assert norm > 0.3
        assert trainer.step(trainer.prepare(index)).tolist() == pytest.approx([loss.item(), norm.item()], rel=2e-4)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (24, 24)])
def test_muon_takes_the_step_of_torchs_own(shape):
    torch.manual_seed(0)
    ours = [torch.randn(shape) for _ in range(3)]
    theirs, start = [weight.clone().requires_grad_() for weight in ours], torch.stack(ours)
    reference = torch.optim.Muon(theirs, lr=0.1, weight_decay=0.2, momentum=muon.MOMENTUM)
    momenta = [torch.zeros(shape) for _ in ours]
    for _ in range(4):
        for weight in theirs:
            weight.grad = torch.randn(shape)
        muon.muon_step(
            ours, [weight.grad.clone() for weight in theirs], momenta, 0.1, 0.2, torch.float32, muon.FIVE_STEPS
        )
        reference.step()
    # torch's works in bf16.
    assert (torch.stack(ours) - torch.stack(theirs)).norm() < 0.03 * (torch.stack(theirs) - start).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("singular_values", [torch.ones(1), torch.ones(48), torch.logspace(0, -1.5, 48)])
def test_a_small_steps_few_rounds_keep_the_directions_and_bring_their_sizes_near_one(singular_values, dtype):
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(size, len(singular_values))).Q for size in (96, 48))
    rounds = muon.newton_schulz_steps((96, 48), step_tokens=1024)
    assert len(rounds) < len(muon.newton_schulz_steps((96, 48), step_tokens=4096))
    update = muon.orthogonalize((left * singular_values @ right.T)[None], dtype, rounds)[0].float()
    assert torch.linalg.matrix_norm(left.T @ update @ right - torch.eye(len(singular_values)), 2) < 0.4
    assert torch.linalg.matrix_norm(update, 2) < 1.4


@pytest.mark.parametrize("speed", [{"train.micro_batch_tokens": 40}, {"train.activation_checkpointing": True}])
def test_a_speed_setting_does_not_change_the_steps(train, speed):
    plain, other = train(), train(speed)
    for name in ("loss", "gradient_norm", "interim_holdout_loss"):
        assert other.values(name) == pytest.approx(plain.values(name), rel=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"train.precision": "bf16"},
        {"train.precision": "fp16"},
        {"train.precision": "bf16", "train.weight_precision": "bf16"},
    ],
)
def test_each_precision_learns_as_fp32_does(train, settings):
    exact, rounded = (train({"train.steps": 30} | extra).values("interim_holdout_loss")[-1] for extra in ({}, settings))
    assert exact < 3
    assert rounded == pytest.approx(exact, rel=0.15)


def test_a_step_that_overflows_fp16_is_redone_and_not_skipped(make_job):
    exact, scaled = (trainer_for(make_job(ADAMW | {"train.precision": name})) for name in ("fp32", "fp16"))
    scaled.loss_scale.fill_(2.0**30)
    for index in range(3):
        torch.testing.assert_close(*(each.step(each.prepare(index)) for each in (scaled, exact)), rtol=0.01, atol=0)
    assert scaled.loss_scale < 2**30


def test_a_run_that_overflows_fp16_at_every_scale_fails(train):
    with pytest.raises(KilnError, match=r"Step 1 overflows fp16.*train.precision=fp32"):
        train(
            ADAMW
            | {
                "train.precision": "fp16",
                "model.config.initializer_range": 100.0,
            }
        )


def test_gradients_are_clipped_where_adamws_kernel_ignores_their_scale(train, monkeypatch):
    settings = ADAMW | {"train.clip": 0.01}
    by_the_kernel, adamw = train(settings), optimizer.adamw
    monkeypatch.setattr(optimizer, "DIVIDING_KERNELS", ())
    monkeypatch.setattr(optimizer, "adamw", lambda *state, grad_scale, **options: adamw(*state, **options))
    torch.testing.assert_close(train(settings).weights, by_the_kernel.weights)


def test_the_rate_follows_the_schedule_in_optimizer_steps(train):
    schedule = {"train.lr": 0.01, "train.warmup": "25%", "train.schedule": "cosine", "train.final_lr_fraction": 0.2}
    rates = train(schedule | {"train.micro_batch_tokens": 64}).values("lr")
    assert rates == pytest.approx([0.005, 0.01, 0.01, 0.009464, 0.008, 0.006, 0.004, 0.002536], rel=1e-3)


def test_a_warm_up_over_half_the_run_is_shortened_with_a_line(train):
    outcome = train({"train.steps": 20, "train.warmup": 100})
    assert outcome.counts["plan"]["warmup"] == 2
    assert "shortened to 2" in outcome.notes


def test_an_example_longer_than_the_context_is_counted_and_reported(train):
    outcome = train({"model.context_length": 24})
    assert 0 < outcome.counts["too_long"] < 4800
    assert f"{outcome.counts['too_long']:,} of" in outcome.notes


def test_the_best_weights_are_kept_and_patience_ends_the_run(train, plain_text):
    outcome = train(
        plain_text
        | ADAMW
        | {"train.lr": 3, "train.steps": 60, "train.evaluate_every": 1, "train.patience": 3, "train.warmup": 30}
    )
    scores = dict(outcome.curve("interim_holdout_loss"))
    best = min(scores, key=scores.get)
    assert outcome.counts["best_step"] == best == outcome.counts["steps"] - 3
    until_best = train(
        plain_text
        | ADAMW
        | {"train.lr": 3, "train.steps": 60, "train.evaluate_every": 1, "train.patience": 1, "train.warmup": 30}
    )
    assert until_best.counts["best_step"] == best
    assert all(torch.equal(weight, until_best.weights[name]) for name, weight in outcome.weights.items())


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(train, make_job, monkeypatch):
    job, honest = make_job({"train.checkpoint_every": 2}), Trainer.step

    def spoiling(trainer, work, after_pass):
        if work.index == 5:
            trainer.model.get_output_embeddings().weight.data[0, 0] = torch.nan
        return honest(trainer, work, after_pass)

    monkeypatch.setattr(Trainer, "step", spoiling)
    with pytest.raises(KilnError, match="not finite at step 6"):
        train(job=job)
    assert checkpoint_keys(job.key)[-1].endswith("04")
    monkeypatch.setattr(Trainer, "step", honest)
    assert all(weight.isfinite().all() for weight in train(job=job).weights.values())


def test_a_run_of_minutes_gives_no_guess_at_its_time(train, monkeypatch):
    monkeypatch.setattr("lmkiln.training.trainer.compile_layers", lambda *_: None)
    assert "usual rate" in train({"train.compile": True}).notes
    assert "usual rate" not in train({"train.compile": True, "train.steps": None, "train.minutes": 0.01}).notes


def test_more_minutes_than_a_corpus_can_use_give_the_model_of_four_epochs(train, plain_text):
    silent = plain_text | {"train.steps": None, "train.batch_size": None}
    timed, counted = train(silent | {"train.minutes": 1000}), train(silent | {"train.epochs": 4})
    assert "over 4 epochs would overfit" in timed.notes
    assert timed.counts["plan"] == counted.counts["plan"]
    assert timed.values("loss") == counted.values("loss")


def test_minutes_become_steps_once_and_a_resumed_run_keeps_them(train, make_job):
    job = make_job({"train.steps": None, "train.minutes": 0.01})
    first, again = train(job=job), train(job=job)
    assert "Timing a few steps" in first.notes
    assert "Timing a few steps" not in again.notes
    assert first.counts["steps"] == first.counts["plan"]["steps"] == again.counts["steps"]
