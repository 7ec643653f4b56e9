import pytest
import torch

from lmkiln.models.architectures import config_values
from lmkiln.models.building import new_model

SMALL = {"hidden_size": 32, "num_attention_heads": 4}
TINY_CONFIGS = {
    "gpt2": SMALL,
    "llama": SMALL | {"num_key_value_heads": 2},
    "qwen3": SMALL,
    "mistral": SMALL | {"sliding_window": 5},
    "starcoder2": SMALL | {"sliding_window": 7},
    "gemma2": SMALL,
    "bloom": SMALL,
    "phi": SMALL,
    "cohere": SMALL,
    "mamba": {"hidden_size": 32},
}


@pytest.fixture(scope="session")
def tiny_model():
    def build(architecture, vocab_size=50, **config):
        torch.manual_seed(0)
        values = config_values(architecture, 2, 256, TINY_CONFIGS[architecture] | config)
        model = new_model(architecture, values, vocab_size)
        with torch.no_grad():
            for weight in model.parameters():
                weight.add_(torch.randn_like(weight) * 0.1)
        return model

    return build
