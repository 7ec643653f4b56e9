from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config

import lmkiln
from lmkiln.data.tokens import TokenFiles, open_tokens
from lmkiln.models.devices import CPU, Hardware
from lmkiln.recipe.model import Shape
from lmkiln.recipe.training import Execution
from lmkiln.runtime.errors import KilnError
from lmkiln.store.opening import open_store
from lmkiln.training.distributed import Ranks
from lmkiln.training.memory import Workload, fitting_passes, require_room
from lmkiln.training.plan import make_plan
from lmkiln.training.trainer import Trainer

QWEN3_8B = Qwen3Config(
    hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8, dtype="bfloat16"
)
LORA = {"rank": 16}


@pytest.fixture(scope="module")
def on_gpu():
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(QWEN3_8B)

    def workload(gigabytes, ranks=1, execution=None, **shape):
        gpu = SimpleNamespace(device=torch.device("cuda"), ranks=ranks, total_memory=gigabytes * 1e9, name="This GPU")
        return Workload(skeleton, Shape(**shape), "bf16", "fp32", 2048, 65536, True, gpu, Execution(**execution or {}))

    return workload


def test_passes_shrink_with_the_memory_until_activations_are_recomputed(on_gpu):
    large, smaller, small = (fitting_passes(on_gpu(size, lora=LORA)) for size in (141, 80, 24))
    assert large.tokens > smaller.tokens >= 2048
    assert [each.recompute for each in (large, smaller, small)] == [False, False, True]
    assert 16.4e9 < small.peak_bytes < 24e9
    assert fitting_passes(on_gpu(80, lora=LORA), halvings=3).recompute


@pytest.mark.parametrize(
    ("gigabytes", "given", "way_out"),
    [
        (80, {}, "With model.lora.rank=16 it"),
        (80, {"ranks": 8}, "With train.sharding=fsdp it"),
        (12, {}, "With model.lora.rank=16 model.quantize=nf4 it"),
        (24, {"lora": LORA, "execution": {"activation_checkpointing": False}}, "activation_checkpointing=auto it"),
        (4, {"lora": LORA}, "No setting makes it fit"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_fewest_settings_that_would(on_gpu, gigabytes, given, way_out):
    with pytest.raises(KilnError, match=way_out):
        require_room(on_gpu(gigabytes, **given))


def test_a_model_too_large_is_refused_by_plan_and_by_training_before_any_weight_is_read(make_job, train, tmp_path):
    QWEN3_8B.save_pretrained(tmp_path)
    job = make_job({"train.memory_gb": 30})
    with pytest.raises(KilnError, match=r"8,191M parameters needs at least .* allows 30.0 GB.\nWith model.lora"):
        train(job=job.model_copy(update={"initial_weights": tmp_path}))

    recipe = {"model": None, "model.pretrained": str(tmp_path), "tokenizer": None, "train.memory_gb": 30}
    assert "With model.lora" in lmkiln.plan("demo", recipe)["stages"]["train"]["expected"]["refusal"]
    assert 16.4 < lmkiln.plan("demo", recipe | {"model.lora.rank": 16})["stages"]["train"]["expected"]["memory_gb"] < 30


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("lora", [None, LORA])
def test_the_count_of_activations_is_near_what_autograd_keeps(make_job, plain_text, tmp_path, lora, precision):
    sizes = {"hidden_size": 128, "intermediate_size": 448, "num_attention_heads": 4, "num_key_value_heads": 2}
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=99, num_hidden_layers=4, **sizes)).save_pretrained(tmp_path)
    job = make_job(plain_text | {"train.precision": precision, "train.batch_size": 8})
    job = job.model_copy(update={"initial_weights": tmp_path, "shape": Shape(context_length=128, lora=lora)})
    tokens = open_tokens(TokenFiles.of(open_store().find(*job.tokens)), "train")
    trainer = Trainer(job, plan := make_plan(job, tokens, Hardware(CPU), print), tokens, Ranks(CPU))
    (batch,), kept = trainer.prepare(0).batches, {}

    def keep(tensor):
        return kept.setdefault(tensor.untyped_storage().data_ptr(), tensor)

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        trainer.loss(batch)
    weights = {weight.untyped_storage().data_ptr() for weight in trainer.model.parameters()}
    measured = sum(tensor.untyped_storage().nbytes() for place, tensor in kept.items() if place not in weights)
    work = Workload.of(job, plan, trainer.data, trainer.hardware)
    assert 0.9 < batch.ids.numel() * work.token_bytes(recompute=False) / measured < 1.8
