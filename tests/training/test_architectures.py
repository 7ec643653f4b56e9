import copy
import json
import sys
from importlib.util import find_spec
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, BertConfig, BertLMHeadModel

from lmkiln.data.batching import Examples
from lmkiln.evaluation.generation import continue_prompts
from lmkiln.models.architectures import config_values
from lmkiln.models.building import load_model, new_model
from lmkiln.models.kernels import use_linear_scan
from lmkiln.models.loss import SummedLoss
from lmkiln.models.probe import fast_path_obstacle
from lmkiln.recipe.loading import load_recipe
from lmkiln.recipe.schema import Sampling
from lmkiln.runtime.errors import KilnError
from lmkiln.training import session

HAS_XLSTM = bool(find_spec("xlstm"))
SLSTM = pytest.param("xlstm_slstm", marks=pytest.mark.skipif(not HAS_XLSTM, reason="needs lmkiln[xlstm]"))
ARCHITECTURES = ["llama", "gpt2", "starcoder2", "mamba", "xlstm", SLSTM]
OTHERS = [
    "mamba2",
    "gemma3_text",
    "opt",
    "gpt_neo",
    "falcon",
    "lfm2",
    "qwen3_moe",
    "deepseek_v3",
    "rwkv",
    "bart",
    "bert",
    "jamba",
]
WORDS = 60


def build(architecture, **config):
    torch.manual_seed(0)
    return new_model(architecture, config_values(architecture, 2, 128, config), WORDS)


def random_ids(*shape):
    return torch.randint(WORDS, shape, generator=torch.Generator().manual_seed(sum(shape)))


def summed_loss(model, rows):
    """All the rows in one step, on the path that training takes."""
    loss = SummedLoss(model, fast=not fast_path_obstacle(model, 100))
    examples = Examples.of([(row.numpy(), np.ones(len(row), bool)) for row in rows])
    return sum(loss(batch) for batch in loss.layout(True, 4096).micro_batches(examples))


@pytest.fixture(scope="module")
def runs():
    return {}


@pytest.fixture(params=ARCHITECTURES)
def trained(request, runs, train, plain_text, monkeypatch):
    """A run on text that counts upward, with the model as it lay in memory."""
    if request.param not in runs:
        trainers, make = [], session.Trainer
        monkeypatch.setattr(session, "Trainer", lambda *given: trainers.append(make(*given)) or trainers[-1])
        shape = {"model.architecture": request.param, "model.config": None, "train.steps": 30}
        runs[request.param] = train(plain_text | shape), trainers[0]
    return runs[request.param]


@pytest.fixture
def model(trained):
    return load_model(trained[0].job.out).requires_grad_(False)


def test_it_learns(trained):
    # Guessing among the 60 words costs 4.1. All that cannot be known is where a document begins and ends.
    assert trained[0].values("interim_holdout_loss")[-1] < 1


def test_it_is_causal(model):
    ids = random_ids(1, 64)
    changed = torch.cat([ids[:, :40], (ids[:, 40:] + 1) % WORDS], dim=1)
    before, after = model(ids).logits[0], model(changed).logits[0]
    torch.testing.assert_close(before[:40], after[:40])
    assert (before[40] - after[40]).abs().max() > 0.1


def test_it_keeps_the_examples_of_a_step_apart(model):
    stem = random_ids(60)
    rows = [stem, torch.cat([stem[:9], random_ids(30)]), stem[:20], random_ids(5), random_ids(33)]
    alone = sum(F.cross_entropy(model(row[None, :-1]).logits[0], row[1:], reduction="sum") for row in rows)
    assert summed_loss(model, rows).item() == pytest.approx(alone.item(), rel=1e-5)


def test_transformers_reloads_it_with_equal_logits(trained):
    outcome, trainer = trained
    assert outcome.counts["best_step"] == outcome.counts["steps"]
    reloaded, ids = AutoModelForCausalLM.from_pretrained(outcome.job.out, trust_remote_code=False), random_ids(2, 50)
    with trainer.loss.plain_model() as in_memory:
        torch.testing.assert_close(reloaded(ids).logits, in_memory.eval()(ids).logits, atol=1e-4, rtol=1e-5)


def test_generating_with_its_cache_gives_the_likeliest_tokens(model):
    prompt, greedy = random_ids(7).tolist(), Sampling(temperature=0, max_new_tokens=20)
    (drawn,) = continue_prompts(model, [prompt], greedy, end_id=model.config.vocab_size, context_length=64, seed=0)
    likeliest = model(torch.tensor([prompt + drawn])).logits[0].argmax(-1)
    assert drawn == likeliest[6:26].tolist()


@pytest.mark.parametrize("architecture", OTHERS)
def test_a_name_alone_gives_a_small_causal_model(architecture):
    model, ids = build(architecture).eval(), random_ids(1, 12)
    assert 100_000 < model.num_parameters() < 2_000_000
    torch.testing.assert_close(model(ids).logits[:, :5], model(ids[:, :5]).logits, atol=1e-4, rtol=1e-4)


def test_a_size_may_go_by_its_usual_name_or_the_configs_own():
    usual = build("xlstm", hidden_size=64, num_attention_heads=2, num_hidden_layers=3).config
    own = build("xlstm", embedding_dim=64, num_heads=2, num_blocks=3).config
    assert usual.to_dict() == own.to_dict()
    assert (own.hidden_size, own.embedding_dim, own.num_heads, own.num_blocks) == (64, 64, 2, 3)


def test_the_loss_that_balances_experts_is_in_the_gradient_but_not_in_the_curve():
    ours, rows = build("mixtral", hidden_size=32, router_aux_loss_coef=0.5), [random_ids(20), random_ids(8)]
    theirs, ids = copy.deepcopy(ours), torch.stack([rows[0], F.pad(rows[1], (0, 12), value=-100)])
    inputs, labels = ids[:, :-1], ids[:, 1:].contiguous()
    output = theirs(
        inputs.clamp(min=0), attention_mask=labels >= 0, labels=labels, shift_labels=labels, output_router_logits=True
    )
    output.loss.backward()
    loss = summed_loss(ours, rows) / 26
    loss.backward()
    assert loss.item() == pytest.approx((output.loss - 0.5 * output.aux_loss).item())
    for weight, reference in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, reference.grad)


@pytest.mark.parametrize("architecture", ["mamba", "falcon_mamba", "jamba"])
def test_the_linear_scan_gives_mambas_own_values_and_gradients_and_changes_no_other_model(architecture, monkeypatch):
    ours, theirs = (build(architecture, hidden_size=32) for _ in range(2))
    source = sys.modules[type(ours).__module__]
    own_scan = Mock(wraps=source.mamba_selective_scan)
    monkeypatch.setattr(source, "mamba_selective_scan", own_scan)
    use_linear_scan(ours)
    ids, mask = random_ids(2, 9), (torch.arange(9) >= torch.tensor([[0], [3]])).long()

    def step(model):
        logits = model(ids, attention_mask=mask, use_cache=False).logits
        return logits, torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    linear = step(ours)
    assert not own_scan.called
    torch.testing.assert_close(linear, step(theirs), atol=1e-4, rtol=1e-4)
    assert own_scan.called
    options = {"attention_mask": mask, "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(ours.generate(ids, **options), theirs.generate(ids, **options))


@pytest.mark.parametrize(
    ("architecture", "config", "message"),
    [
        ("gemma3", {}, "such as gemma3_text"),
        ("roberta", {}, "Name bert"),
        ("bert", {"is_decoder": False}, "its tokens see later ones"),
        ("llama", {"num_attention_heads": 4, "num_key_value_heads": 3}, "Change them in model.config"),
        ("llama", {"hidden_size": "wide"}, "whole number"),
        ("llama", {"vocab_size": 9}, "tokenizer.vocab_size"),
    ],
)
def test_what_cannot_work_is_refused_before_training(architecture, config, message):
    with pytest.raises(KilnError, match=message):
        build(architecture, **config)


def test_a_pretrained_encoder_is_refused(tmp_path):
    BertLMHeadModel(BertConfig(vocab_size=WORDS, hidden_size=24, num_hidden_layers=1)).save_pretrained(tmp_path)
    with pytest.raises(KilnError, match="not a causal language model"):
        load_model(tmp_path)


def test_code_in_a_model_folder_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(KilnError, match="custom code"):
        load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(HAS_XLSTM, reason="lmkiln[xlstm] is installed")
def test_slstm_blocks_without_their_extra_say_what_to_install(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "xlstm_slstm"}')
    for attempt in (lambda: build("xlstm_slstm"), lambda: load_model(tmp_path)):
        with pytest.raises(KilnError, match=r"pip install 'lmkiln\[xlstm\]'"):
            attempt()


def test_slstm_blocks_in_pieces_give_the_logits_of_the_packages_own_model():
    xlstm = pytest.importorskip("xlstm", reason="needs lmkiln[xlstm]")
    ours, ids = build("xlstm_slstm", hidden_size=32, num_heads=4, slstm_at=[0]), random_ids(2, 50)
    for weight in ours.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    slstm = xlstm.sLSTMBlockConfig(xlstm.sLSTMLayerConfig(backend="vanilla"))
    sizes = {"vocab_size": WORDS, "embedding_dim": 32, "num_blocks": 2, "context_length": 50, "slstm_at": [0]}
    theirs = xlstm.xLSTMLMModel(xlstm.xLSTMLMModelConfig(xlstm.mLSTMBlockConfig(), slstm, **sizes))
    theirs.load_state_dict(ours.stack.state_dict())
    torch.testing.assert_close(ours(ids).logits, theirs(ids))


def test_the_shipped_recipes_name_a_public_source_or_ask_for_one():
    assert load_recipe("music").data.source == "hf://datasets/TristanBehrens/js-fakes-4bars"
    with pytest.raises(KilnError, match=r"data\.source is missing"):
        load_recipe("text")
