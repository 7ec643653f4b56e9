"""LoRA, through peft."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lmkiln.recipe.model import Lora
from lmkiln.runtime.errors import KilnError

ADAPTER_FOLDER = "adapter"


def add_adapter(model: PreTrainedModel, lora: Lora, new_tokens: list[int], dropout: float) -> Any:
    """Changes the model in place, and gives the wrapper. New tokens are trained too: frozen, they mean nothing."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=dropout,
        target_modules=lora.targets or "all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=dict.fromkeys(_table_names(model), new_tokens) if new_tokens else None,
    )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise KilnError(
            f"model.lora does not fit this model: {error} Name its layers in model.lora.targets."
        ) from error


def save_merged(adapted: Any, base: str, revision: str | None, out: Path) -> None:
    """A plain model, and beside it the adapter. In the same folder, transformers would apply it a second time."""
    config = adapted.peft_config["default"]
    config.base_model_name_or_path, config.revision = base, revision
    config.target_modules = sorted(config.target_modules)
    adapted.save_pretrained(out / ADAPTER_FOLDER, save_embedding_layers=False)
    (out / ADAPTER_FOLDER / "README.md").unlink(missing_ok=True)
    adapted.merge_and_unload().save_pretrained(out)


def _table_names(model: PreTrainedModel) -> list[str]:
    """peft follows a tie by itself."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embeddings] if embeddings.weight is head.weight else [embeddings, head]
    return [name for name, module in model.named_modules() if module in tables]
