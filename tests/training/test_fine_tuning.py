import json

import pytest
import torch
from peft import PeftModel, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    LlamaConfig,
    LlamaForCausalLM,
)

from lmkiln.data.tokens import TokenFiles, open_tokens
from lmkiln.evaluation.validation_set import validation_set
from lmkiln.models.building import fit_vocabulary, load_model
from lmkiln.models.devices import CPU, Hardware
from lmkiln.models.files import fetch_model
from lmkiln.models.lora import add_adapter
from lmkiln.recipe.model import Lora
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import resolve_repo
from lmkiln.store.opening import open_store
from lmkiln.training.distributed import Ranks
from lmkiln.training.loop import Stopped
from lmkiln.training.plan import make_plan
from lmkiln.training.trainer import Trainer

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

    def make(lora=None, quantize=None, **settings):
        job = make_job({f"train.{key}": value for key, value in settings.items()})
        shape = type(job.shape)(context_length=64, lora=lora, quantize=quantize)
        return job.model_copy(update={"initial_weights": base, "shape": shape, "base_name": "owner/base"})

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
    holdout = open_tokens(TokenFiles.of(open_store().find(*outcome.job.tokens)), "holdout")
    examples = validation_set(holdout, 64).examples
    logits, targets = merged(torch.tensor(examples.inputs.clip(0))).logits, torch.tensor(examples.targets).long()
    loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets, ignore_index=-1)
    assert loss.item() == pytest.approx(scores[-1], rel=0.03)


def narrowed(base):
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)


@pytest.mark.parametrize(("quantize", "precision"), [(None, "fp32"), (None, "bf16"), ("nf4", "fp32")])
def test_lora_on_a_bf16_base_takes_the_steps_of_peft(fine_tuning_job, base, quantize, precision):
    narrowed(base)
    rates = {"lr": 0.01, "warmup": 0, "final_lr_fraction": 1, "clip": 0, "micro_batch_tokens": 100}
    job = fine_tuning_job({"rank": 4}, quantize, precision=precision, **rates)
    tokens = open_tokens(TokenFiles.of(open_store().find(*job.tokens)), "train")
    trainer = Trainer(job, make_plan(job, tokens, Hardware(CPU), print), tokens, Ranks(CPU))
    assert trainer.model.model.layers[0].mlp.up_proj.weight.dtype == (torch.uint8 if quantize else torch.bfloat16)

    packing = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if quantize else None
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, quantization_config=packing)
    model.resize_token_embeddings(tokens.vocab_size, mean_resizing=False)
    get_peft_model(model, trainer.model.peft_config["default"])
    assert not model.load_state_dict(trainer.model.state_dict(), strict=False).unexpected_keys
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01, weight_decay=0)
    for index in range(5):
        examples = trainer.data.step(index, 16, seed=0)
        logits = model.train()(torch.tensor(examples.inputs).clamp_min(0).long()).logits
        loss = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(examples.targets).long(), ignore_index=-1)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.requires_grad])
        optimizer.step()
        ours = trainer.step(trainer.prepare(index)).tolist()
        assert ours == pytest.approx([loss.item(), norm.item()], rel=2e-4 if precision == "fp32" else 2e-2)


@pytest.mark.parametrize(("lora", "quantize"), [(None, None), ({"rank": 2}, None), ({"rank": 2}, "nf4")])
def test_the_trained_weights_are_stored_in_the_type_of_their_base(train, fine_tuning_job, base, lora, quantize):
    narrowed(base)
    weights = train(job=fine_tuning_job(lora, quantize, steps=2)).weights
    assert {each.dtype for each in weights.values()} == {torch.bfloat16}


@pytest.mark.long
@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.parametrize("base", [True], indirect=True)
def test_a_bf16_base_that_two_ranks_split_takes_the_steps_of_one(train, train_in_child, fine_tuning_job, base, lora):
    narrowed(base)
    split = train_in_child(job=fine_tuning_job(lora, steps=4, lr=0.01, processes=2, sharding="fsdp"))
    alone = train(job=fine_tuning_job(lora, steps=4, lr=0.01))
    for name in ("loss", "gradient_norm", "interim_holdout_loss"):
        assert split.values(name) == pytest.approx(alone.values(name), rel=2e-3)


def test_lora_resumes_to_identical_weights(train, fine_tuning_job):
    job = fine_tuning_job({"rank": 2}, checkpoint_every=2)
    with pytest.raises(Stopped):
        train(job=job, stop_at=4)
    resumed, whole = train(job=job), train(job=fine_tuning_job({"rank": 2}))
    assert "Resuming" in resumed.notes
    assert all(torch.equal(weight, whole.weights[name]) for name, weight in resumed.weights.items())


@pytest.mark.parametrize("base", [False], indirect=True)
def test_an_adapter_on_the_head_is_trained(train, fine_tuning_job, base):
    job = fine_tuning_job({"rank": 2, "targets": ["lm_head"]}, steps=2)
    tokens = open_tokens(TokenFiles.of(open_store().find(*job.tokens)), "train")
    config = LlamaConfig.from_pretrained(base, vocab_size=tokens.vocab_size, eos_token_id=tokens.end_id)
    (start := LlamaForCausalLM(config)).save_pretrained(base)
    assert not torch.equal(train(job=job).weights["lm_head.weight"], start.lm_head.weight)


def test_a_wrong_lora_target_is_named(train, fine_tuning_job):
    with pytest.raises(KilnError, match="nowhere"):
        train(job=fine_tuning_job({"rank": 2, "targets": ["nowhere"]}))


def with_vision(kind, tied):
    """The real architectures, a few units wide."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"vocab_size": OLD_TOKENS, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.1}
    vision = sizes | {"image_size": 28, "patch_size": 14}
    if kind == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
        text |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, tie_word_embeddings=tied)
    return AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize(("tied", "original_names"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", "mistral3"])
def test_the_text_part_of_a_model_with_vision_gives_its_logits_and_saves_as_a_text_model(
    tmp_path, kind, tied, original_names
):
    whole, ids = with_vision(kind, tied), torch.arange(20, 40)[None]
    whole.save_pretrained(tmp_path / "whole", save_original_format=original_names)
    load_model(tmp_path / "whole").save_pretrained(tmp_path / "text")
    text = AutoModelForCausalLM.from_pretrained(tmp_path / "text")
    assert text.config.model_type == whole.config.text_config.model_type
    assert (text.lm_head.weight is text.get_input_embeddings().weight) == tied
    torch.testing.assert_close(text(ids).logits, whole(input_ids=ids).logits)


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_model_with_vision_trains_its_text_part(train, make_job, tmp_path, kind, lora):
    with_vision(kind, tied=True).save_pretrained(tmp_path / "whole")
    job = make_job({"train.lr": 0.01, "train.batch_size": 4})
    outcome = train(
        job=job.model_copy(update={"initial_weights": tmp_path / "whole", "shape": type(job.shape)(lora=lora)})
    )
    assert outcome.counts["plan"]["architecture"] == f"{kind}_text"
    holdout = open_tokens(TokenFiles.of(open_store().find(*job.tokens)), "holdout")
    examples = validation_set(holdout, 64, 8192).examples
    logits = AutoModelForCausalLM.from_pretrained(job.out)(torch.tensor(examples.inputs.clip(0))).logits
    loss = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(examples.targets).long(), ignore_index=-1)
    assert loss.item() == pytest.approx(min(outcome.values("interim_holdout_loss")), rel=1e-3)
    assert loss < outcome.values("loss")[0]


def test_a_folder_with_an_adapter_is_refused_with_or_without_a_model(base, tmp_path):
    adapted = add_adapter(load_model(base), Lora(rank=2), [], dropout=0)
    for folder, message in [(base, "both a model and a peft adapter"), (tmp_path / "alone", "not a whole model")]:
        adapted.save_pretrained(folder)
        with pytest.raises(KilnError, match=message):
            fetch_model(resolve_repo(str(folder)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}, "is quantized"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "is quantized"),
        ({"intermediate_size": 512}, "another shape"),
    ],
)
def test_weights_that_are_quantized_or_packed_are_refused(train, fine_tuning_job, base, change, message):
    (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | change))
    with pytest.raises(KilnError, match=message):
        train(job=fine_tuning_job())


def test_weights_that_are_cut_short_are_refused(base):
    (base / "model.safetensors").write_bytes((base / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(KilnError, match="does not load"):
        load_model(base)
