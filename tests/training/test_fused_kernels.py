import shutil

import pytest
import torch

from lmkiln.runtime.errors import KilnError


def test_a_compiled_model_that_computes_something_else_is_not_trained(train, plain_text, monkeypatch):
    def spoil(model, *_, **__):
        """The loss stays right, and only the gradient is wrong."""
        model.model.layers[-1].register_forward_hook(lambda _, __, output: output + (output - output.detach()))

    monkeypatch.setattr("lmkiln.training.trainer.compile_layers", spoil)
    with pytest.raises(KilnError, match="its gradient differs by 100%"):
        train(plain_text | {"train.compile": True})


def test_forests_in_few_shapes_take_the_steps_of_the_standard_kernels(train):
    with torch.compiler.set_stance("force_eager"):
        fused, standard = train({"train.kernels": "graphed"}), train()
    for name in ("loss", "gradient_norm", "interim_holdout_loss"):
        assert fused.values(name) == pytest.approx(standard.values(name), rel=2e-3)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_forests_with_a_fused_capped_head_take_the_steps_of_the_standard_kernels(train):
    capped = {"model.architecture": "gemma3_text", "model.config.final_logit_softcapping": 5.0, "model.depth": 1}
    settings = capped | {"train.steps": 3, "train.batch_size": 4, "train.optimizer": "adamw"}
    fused, standard = train(settings | {"train.kernels": "graphed"}), train(settings)
    assert "shared prefixes" in fused.notes and "Compiling" in fused.notes
    for name in ("loss", "gradient_norm", "interim_holdout_loss"):
        assert fused.values(name) == pytest.approx(standard.values(name), rel=2e-3)
