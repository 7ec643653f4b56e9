import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from lmkiln.corpus.tokens import open_tokens
from lmkiln.errors import KilnError
from lmkiln.evaluation.holdout import held_out_text
from lmkiln.models.building import fit_vocabulary, load_model
from lmkiln.store.opening import open_store
from lmkiln.training.loop import Stopped

OLD_TOKENS = 400


@pytest.fixture(params=[True, False], ids=["tied", "untied"])
def base(request, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=OLD_TOKENS, tie_word_embeddings=request.param, initializer_range=0.1, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def fine_tuning_job(make_job, base):
    """On the demo's tokens, some of which the base model does not have."""

    def make(lora=None, **settings):
        job = make_job({f"train.{key}": value for key, value in settings.items()})
        shape = type(job.shape)(context_length=64, lora=lora)
        return job.model_copy(update={"pretrained": base, "shape": shape, "base_name": "owner/base"})

    return make


def test_new_tokens_start_from_the_mean_and_a_tie_stays(base):
    before, after = load_model(base), load_model(base)
    fit_vocabulary(after, OLD_TOKENS + 2)
    for table in ("get_input_embeddings", "get_output_embeddings"):
        old, new = getattr(before, table)().weight, getattr(after, table)().weight
        assert torch.allclose(new, torch.cat([old, old.mean(0).expand(2, -1)]))
    assert (after.lm_head.weight is after.model.embed_tokens.weight) == before.config.tie_word_embeddings


def test_lora_exports_the_merged_model_that_trained_and_an_adapter_that_peft_loads(train, fine_tuning_job, base):
    outcome = train(job=fine_tuning_job({"rank": 4}, steps=30, lr=0.01, evaluate_every=10))
    scores, out = outcome.values("interim_holdout_loss"), outcome.job.out
    assert scores[-1] < scores[0]
    merged = AutoModelForCausalLM.from_pretrained(out)
    assert not any("lora" in name for name, _ in merged.named_parameters())
    assert json.loads((out / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == "owner/base"

    start = load_model(base)
    fit_vocabulary(start, merged.config.vocab_size)
    assert torch.equal(merged.lm_head.weight[10:OLD_TOKENS], start.lm_head.weight[10:OLD_TOKENS])
    assert not torch.equal(merged.lm_head.weight[OLD_TOKENS:], start.lm_head.weight[OLD_TOKENS:])
    ids = torch.arange(390, 410)[None]
    assert torch.allclose(PeftModel.from_pretrained(start, out / "adapter")(ids).logits, merged(ids).logits, atol=1e-4)
    holdout = open_tokens(open_store().find(*outcome.job.tokens), "holdout")
    examples = held_out_text(holdout, 64).examples
    logits, targets = merged(torch.tensor(examples.inputs.clip(0))).logits, torch.tensor(examples.targets).long()
    loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets, ignore_index=-1)
    assert loss.item() == pytest.approx(scores[-1], rel=0.03)


def test_lora_resumes_to_identical_weights(train, fine_tuning_job):
    job = fine_tuning_job({"rank": 2}, checkpoint_every=2)
    with pytest.raises(Stopped):
        train(job=job, stop_at=4)
    resumed, whole = train(job=job), train(job=fine_tuning_job({"rank": 2}))
    assert "Resuming" in resumed.notes
    assert all(torch.equal(weight, whole.weights[name]) for name, weight in resumed.weights.items())


def test_a_wrong_lora_target_is_named(train, fine_tuning_job):
    with pytest.raises(KilnError, match="nowhere"):
        train(job=fine_tuning_job({"rank": 2, "targets": ["nowhere"]}))
