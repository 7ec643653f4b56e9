import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkiln.data.batching import Examples
from lmkiln.data.micro_batches import FewShapes, Layout, Targets
from lmkiln.models import loss as head
from lmkiln.models.attention import flex_tree
from lmkiln.models.folded_layer import FoldedLayer, fold_layers
from lmkiln.models.kernels import fuse_activations
from lmkiln.models.lora import add_adapter
from lmkiln.models.loss import SummedLoss
from lmkiln.models.probe import fast_path_obstacle
from lmkiln.recipe.model import Lora

FAST = ["gpt2", "llama", "qwen3", "mistral", "starcoder2"]
OWN_FORWARD = ["gemma2", "bloom", "phi", "cohere", "mamba"]


def random_forest(seed, count, longest=70):
    """Examples that branch off each other anywhere, with duplicates, and with loss on any stretch or on none."""
    draw, examples = np.random.default_rng(seed), []
    for _ in range(count):
        parent = examples[draw.integers(len(examples))][0] if examples else np.array([1])
        stem = parent[: draw.integers(1, len(parent) + 1)] if draw.random() < 0.85 else np.array([draw.integers(50)])
        ids = np.concatenate([stem, draw.integers(draw.choice([2, 50]), size=draw.integers(30))])[:longest]
        examples.append((ids, draw.random(len(ids)) < draw.choice([0, 0.4, 1], p=[0.1, 0.5, 0.4])))
    return examples


def padded_reference(model, examples):
    """transformers' own loss on one right-padded batch."""
    width = max(len(ids) for ids, _ in examples) + 1
    pad = [(0, width - len(ids)) for ids, _ in examples]
    ids = torch.tensor(np.array([np.pad(ids, room) for (ids, _), room in zip(examples, pad, strict=True)]))
    learned = torch.tensor(np.array([np.pad(mask, room) for (_, mask), room in zip(examples, pad, strict=True)]))
    present = torch.arange(width) < torch.tensor([len(ids) for ids, _ in examples])[:, None]
    model.zero_grad()
    loss = model(ids, attention_mask=present.long(), labels=ids.masked_fill(~learned, -100), num_items_in_batch=1).loss
    loss.backward()
    return loss.item(), gradients(model)


def ours(model, examples, micro_batch_tokens=4096, prompted=True, dtype=torch.float32, fast=None):
    model = copy.deepcopy(model)
    model.zero_grad()
    fuse_activations(model)
    loss, total = SummedLoss(model, fast=not fast_path_obstacle(model, 70) if fast is None else fast, dtype=dtype), 0
    for batch in loss.layout(prompted, micro_batch_tokens).micro_batches(Examples.of(examples)):
        part = loss(batch)
        part.backward()
        total += part.item()
    return total, gradients(model)


def gradients(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def assert_same_step(result, reference, tolerance=2e-5):
    assert result[0] == pytest.approx(reference[0], rel=tolerance)
    assert (result[1] - reference[1]).norm() <= tolerance * reference[1].norm()


@pytest.mark.parametrize("architecture", FAST)
@settings(max_examples=15)
@given(seed=st.integers(0, 2**32), count=st.integers(1, 24), micro_batch_tokens=st.sampled_from([1, 50, 200, 4096]))
def test_shared_prefixes_give_the_loss_and_gradients_of_padded_batches(
    tiny_model, architecture, seed, count, micro_batch_tokens
):
    model, examples = tiny_model(architecture), random_forest(seed, count)
    assert fast_path_obstacle(model, 70) is None
    assert_same_step(ours(model, examples, micro_batch_tokens), padded_reference(model, examples))


@pytest.mark.parametrize("architecture", FAST)
def test_rows_of_plain_text_give_the_loss_and_gradients_of_padded_batches(tiny_model, architecture):
    model, examples = tiny_model(architecture), random_forest(1, 9)
    assert_same_step(ours(model, examples, 150, prompted=False), padded_reference(model, examples))


@pytest.mark.parametrize("architecture", OWN_FORWARD)
def test_a_model_that_the_fast_path_would_get_wrong_takes_its_own_forward_pass(tiny_model, architecture):
    model, examples = tiny_model(architecture), random_forest(2, 8)
    assert fast_path_obstacle(model, 70)
    assert_same_step(ours(model, examples, 100), padded_reference(model, examples), 1e-4)


def test_a_scale_of_the_logits_is_noticed(tiny_model):
    assert "scales" in fast_path_obstacle(tiny_model("cohere", logit_scale=0.999), 20)


def test_a_soft_cap_takes_the_fast_path_and_gives_the_step_of_padded_batches(tiny_model):
    model, examples = (
        tiny_model("gemma2", attn_logit_softcapping=None, final_logit_softcapping=0.7),
        random_forest(6, 9),
    )
    assert fast_path_obstacle(model, 70) is None
    assert_same_step(ours(model, examples, 100), reference := padded_reference(model, examples))
    model.zero_grad()
    loss = SummedLoss(model, fast=True)
    (batch,) = loss.layout(True, 4096).micro_batches(Examples.of(examples))
    (by_example := loss(batch, lambda log_probs: -log_probs.sum())).backward()
    assert_same_step((by_example.item(), gradients(model)), reference)


def in_few_shapes(examples, flex, micro_batch_tokens=4096):
    return Layout(True, micro_batch_tokens, few_shapes=FewShapes(400, flex)).micro_batches(Examples.of(examples))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("flex", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_a_forest_that_is_padded_to_few_shapes_gives_the_loss_of_padded_batches(tiny_model, architecture, flex):
    """A CPU has only the forward pass of flex attention."""
    model, examples = tiny_model(architecture), random_forest(7, 60)
    wanted, loss = padded_reference(model, examples)[0], SummedLoss(model, fast=True)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        assert sum(map(loss, in_few_shapes(examples, flex))).item() == pytest.approx(wanted, rel=2e-5)


@pytest.mark.parametrize("flex", [False, True])
def test_forests_of_many_sizes_come_in_few_shapes(flex):
    trees = [batch.tree for seed in range(40) for batch in in_few_shapes(random_forest(seed, 100), flex)]
    assert len({tuple(each.shape for each in vars(tree).values()) for tree in trees}) <= 4


@pytest.mark.parametrize("seed", range(5))
def test_the_squares_that_flex_attention_skips_or_takes_unmasked_are_those_that_it_may(seed):
    """Only the compiled kernel reads these lists."""
    draw = np.random.default_rng(seed)
    stem = draw.integers(50, size=300)
    rows = [np.concatenate([stem[: draw.integers(300)], draw.integers(50, size=390)])[:400] for _ in range(8)] + [
        stem
    ] * 2
    (batch,) = in_few_shapes([(ids, np.ones(len(ids), bool)) for ids in rows], flex=True)
    mask, places = flex_tree(batch.tree).mask, torch.arange(batch.ids.numel())
    squares = mask.mask_mod(0, 0, places[:, None], places).view(-1, 128, len(places) // 128, 128)

    def listed(counts, indices):
        return [sorted(row[:count].tolist()) for count, row in zip(counts[0, 0], indices[0, 0], strict=True)]

    full, partly = squares.all(dim=(1, 3)), squares.any(dim=(1, 3)) & ~squares.all(dim=(1, 3))
    assert full.any() and (~(full | partly)).tril().any()
    assert listed(mask.full_kv_num_blocks, mask.full_kv_indices) == [row.nonzero()[:, 0].tolist() for row in full]
    assert listed(mask.kv_num_blocks, mask.kv_indices) == [row.nonzero()[:, 0].tolist() for row in partly]


def test_long_examples_take_larger_blocks_and_give_the_same_step(tiny_model):
    draw = np.random.default_rng(0)
    stem = draw.integers(50, size=300)
    rows = [np.concatenate([stem[:cut], draw.integers(50, size=90)]) for cut in (300, 300, 140, 7)]
    model, examples = tiny_model("llama"), [(ids, np.arange(len(ids)) > 100) for ids in rows]
    assert_same_step(ours(model, examples), padded_reference(model, examples))


def test_the_head_gives_the_same_step_in_many_chunks(tiny_model, monkeypatch):
    model, examples = tiny_model("gpt2"), random_forest(3, 20)
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", 64 * 7)
    assert_same_step(ours(model, examples), padded_reference(model, examples))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_near_fp32_when_a_target_repeats_hundreds_of_times(tiny_model, dtype):
    model = tiny_model("gpt2")
    examples = [(np.array([1, 2, 3 + (number % 7 == 0)]), np.ones(3, bool)) for number in range(700)]
    assert_same_step(ours(model, examples, dtype=dtype), padded_reference(model, examples), 2e-2)


@pytest.mark.parametrize("shared", [1, 500])
def test_the_heads_fp16_gradient_is_that_of_fp32_far_past_the_range_of_fp16(shared):
    """GPT-2's last states have a few channels in the hundreds, and every caption has the same end token."""
    torch.manual_seed(0)
    hidden, weight = torch.randn(2000 // shared, 16), torch.randn(50, 16) / 10
    hidden[:, 0], weight[:, 0] = 200, 0
    places, ids = np.arange(2000) // shared, np.where(np.arange(2000) % 4, 7, np.arange(2000) % 50)
    given = hidden.requires_grad_(), weight.requires_grad_()
    found = torch.autograd.grad(head.head_loss(*given, Targets.at(places, ids, places), torch.float16), given)
    plain = torch.nn.functional.cross_entropy(hidden[places] @ weight.T, torch.tensor(ids), reduction="sum")
    exact = torch.autograd.grad(plain, given)
    assert exact[1].abs().max() > 4 * torch.finfo(torch.float16).max
    for ours, theirs in zip(found, exact, strict=True):
        assert ((ours - theirs).norm(dim=0) <= 5e-3 * theirs.norm(dim=0)).all()


@pytest.mark.parametrize("architecture", ["gpt2", "mamba"])
def test_a_micro_batch_with_nothing_to_learn_gives_zeros_and_no_nan(tiny_model, architecture):
    loss, gradient = ours(tiny_model(architecture), [(np.array([1, 2, 3]), np.zeros(3, bool))])
    assert loss == 0
    assert gradient.abs().max() == 0


def test_ids_above_65535_reach_the_model(tiny_model):
    model, examples = tiny_model("llama", 70_001), [(np.array([3, 70_000, 65_536, 4], np.uint32), np.ones(4, bool))]
    reference = padded_reference(model, [(ids.astype(np.int64), mask) for ids, mask in examples])
    assert_same_step(ours(model, examples), reference)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3", "mistral", "gemma2", "bloom"])
@pytest.mark.parametrize(("tied", "new_tokens"), [(False, []), (False, [1, 49]), (True, [1, 49])])
def test_lora_gives_the_loss_and_gradients_of_padded_batches(tiny_model, architecture, tied, new_tokens):
    model, examples = tiny_model(architecture, tie_word_embeddings=tied), random_forest(4, 12)
    fast = not fast_path_obstacle(model, 70)
    add_adapter(model, Lora(rank=2), new_tokens, dropout=0)
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.add_(torch.randn_like(weight) * 0.1)
    assert fast == (architecture in FAST)
    assert_same_step(ours(model, examples, 100, fast=fast), padded_reference(model, examples), 1e-4)


@pytest.mark.parametrize("prompted", [True, False])
@pytest.mark.parametrize(
    ("config", "folds"),
    [
        ({}, True),
        ({"num_key_value_heads": 2, "head_dim": 16, "hidden_act": "gelu", "rms_norm_eps": 0.1}, True),
        ({"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}, True),
        ({"attention_bias": True}, False),
    ],
)
def test_folded_layers_give_the_loss_and_gradients_of_transformers_own(tiny_model, config, folds, prompted):
    model, examples = tiny_model("qwen3", **config), random_forest(5, 9)
    reference = padded_reference(model, examples)
    fold_layers(model.train())
    assert [type(layer) is FoldedLayer for layer in model.model.layers] == [folds] * 2
    assert_same_step(ours(model, examples, 150, prompted), reference)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("micro_batch_tokens", [1, 150])
def test_each_examples_log_probability_and_its_gradient_are_transformers_own(
    tiny_model, fast, micro_batch_tokens, monkeypatch
):
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", 2000)
    model, examples, weights = tiny_model("llama"), random_forest(3, 12), torch.linspace(-1, 1, 12)
    alone = [padded_reference(model, [example]) for example in examples]
    model.zero_grad()
    loss, found = SummedLoss(model, fast), torch.zeros(12)
    for batch in loss.layout(True, micro_batch_tokens, together=2).micro_batches(Examples.of(examples)):
        log_probs = loss(batch, lambda each: each)
        (-log_probs @ weights[batch.members]).backward()
        found[batch.members] = log_probs.detach()
    assert (-found).tolist() == pytest.approx([value for value, _ in alone], rel=2e-5)
    expected = weights @ torch.stack([gradient for _, gradient in alone])
    assert (gradients(model) - expected).norm() <= 2e-5 * expected.norm()


@pytest.mark.parametrize("window", [None, 100])
def test_deep_and_shallow_blocks_attend_apart_and_give_the_padded_gradient(tiny_model, window):
    model = tiny_model("mistral", sliding_window=window, max_position_embeddings=512, num_key_value_heads=2)
    assert model.config.num_attention_heads > 2
    long = np.random.default_rng(0).integers(50, size=400)
    examples = [(ids, np.ones(len(ids), bool)) for ids in (long, np.append(long[:250], long[:40]), long[300:])]
    examples += random_forest(1, 6)
    assert_same_step(ours(model, examples, fast=True), padded_reference(model, examples))
