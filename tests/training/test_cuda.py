import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CUDA = {"train.device": "cuda", "train.steps": 12}
NO_SYNC = """
import sys, torch
from lmkiln.data.tokens import TokenFiles, open_tokens
from lmkiln.store.opening import open_store
from lmkiln.models.devices import Hardware
from lmkiln.training.job import Job
from lmkiln.training.plan import make_plan
from lmkiln.training.distributed import Ranks
from lmkiln.training.trainer import Trainer
job, ranks = Job.model_validate_json(sys.argv[1]), Ranks(torch.device("cuda"))
tokens = open_tokens(TokenFiles.of(open_store().find(*job.tokens)), "train")
trainer = Trainer(job, make_plan(job, tokens, Hardware(ranks.device), print), tokens, ranks)
trainer.step(trainer.prepare(0))
torch.cuda.set_sync_debug_mode("error")
trainer.step(trainer.prepare(1))
"""


@pytest.mark.parametrize("prompted", [True, False])
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"train.precision": "fp32"}, 2e-3),
        ({"train.precision": "auto", "train.compile": True}, 3e-2),
        ({"train.precision": "fp16"}, 0.15),
    ],
)
def test_a_gpu_takes_the_steps_of_a_cpu(train, train_in_child, plain_text, prompted, settings, tolerance):
    data = {} if prompted else plain_text
    on_gpu, on_cpu = train_in_child(data | CUDA | settings), train(data | {"train.steps": 12})
    assert torch.cuda.get_device_name() in on_gpu.notes
    for name in ("loss", "interim_holdout_loss"):
        assert on_gpu.values(name) == pytest.approx(on_cpu.values(name), rel=tolerance)


@pytest.mark.parametrize("prompted", [True, False])
def test_a_step_never_waits_for_the_gpu(make_job, plain_text, prompted):
    job = make_job(({} if prompted else plain_text) | CUDA | {"train.precision": "bf16"})
    done = subprocess.run([sys.executable, "-c", NO_SYNC, job.model_dump_json()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def test_running_out_of_gpu_memory_halves_the_pass_and_goes_on(train_in_child, plain_text):
    tokens = 2**16
    # One pass would keep eight such tensors, each a fifth of the memory.
    width = torch.cuda.get_device_properties(0).total_memory // (5 * 2 * tokens) // 64 * 64
    large = {
        "model.config.intermediate_size": width,
        "train.batch_size": tokens // 64,
        "train.micro_batch_tokens": tokens,
    }
    outcome = train_in_child(plain_text | CUDA | large | {"train.steps": 2, "train.precision": "bf16"})
    assert "Memory ran out" in outcome.notes
    assert len(outcome.values("loss")) == 2


@pytest.mark.parametrize("kernels", ["fused", "graphed"])
def test_fused_kernels_take_the_steps_of_a_cpu(train, train_in_child, kernels):
    passes = {"train.micro_batch_tokens": 128, "train.kernels": kernels, "train.precision": "bf16"}
    on_gpu, on_cpu = train_in_child(CUDA | passes), train({"train.steps": 12})
    assert on_gpu.values("loss") == pytest.approx(on_cpu.values("loss"), rel=3e-2)
