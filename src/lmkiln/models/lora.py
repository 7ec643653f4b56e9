"""LoRA, through peft."""

from collections.abc import Iterator
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from lmkiln.models.frozen import embedding_scale, import_bitsandbytes
from lmkiln.models.kernels import layers
from lmkiln.models.weight_files import Rounding, overwrite, round_to_nearest
from lmkiln.recipe.model import Lora
from lmkiln.runtime.errors import KilnError

ADAPTER_FOLDER = "adapter"
# The ids of the tokens that are trained in a frozen table, and how far their rows have moved from the table's.
NewRows = tuple[torch.Tensor, torch.Tensor]


def add_adapter(model: PreTrainedModel, lora: Lora, new_tokens: list[int], dropout: float) -> Any:
    """Changes the model in place, and gives the wrapper. New tokens are trained too: frozen, they mean nothing."""
    import_bitsandbytes()  # before peft does
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora.layer import ParamWrapper
    from peft.tuners.trainable_tokens import TrainableTokensLayer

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
        adapted = get_peft_model(model, config)
    except ValueError as error:
        raise KilnError(
            f"model.lora does not fit this model: {error} Name its layers in model.lora.targets."
        ) from error
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    for experts in (module for module in model.modules() if isinstance(module, ParamWrapper)):
        # peft adds the adapter to the weights themselves, and 16 bits would round it away.
        experts.get_param().data = experts.get_param().data.float()
    for layer in (module for module in model.modules() if isinstance(module, TrainableTokensLayer)):
        layer.register_buffer("ids", torch.tensor(new_tokens).to(model.device), persistent=False)
        layer.forward = MethodType(_with_new_rows, layer)  # type: ignore[method-assign]
    return adapted


def table_parts(table: Any) -> tuple[torch.Tensor, NewRows | None]:
    """The matrix of embeddings or of a head, and the rows of it that an adapter trains."""
    if not (layer := getattr(table, "token_adapter", None)):
        return table.weight, None
    return layer.base_layer.weight, _new_rows(layer)


def _new_rows(layer: Any) -> NewRows:
    return layer.ids, layer.trainable_tokens_delta["default"] - layer.base_layer.weight[layer.ids]


def _with_new_rows(layer: Any, given: torch.Tensor) -> torch.Tensor:
    """peft would copy the whole table in each pass, and take a gradient as large."""
    output, (ids, moves) = layer.base_layer(given), _new_rows(layer)
    if not isinstance(layer.base_layer, torch.nn.Embedding):
        return output.index_add(-1, ids, F.linear(given.to(moves), moves).to(output))
    slots = torch.searchsorted(ids, given.contiguous()).clamp_max(len(ids) - 1)
    moved = F.embedding(slots, moves * embedding_scale(layer.base_layer)) * (ids[slots] == given)[..., None]
    return output + moved.to(output)


def spare_input_casts(model: PreTrainedModel) -> None:
    """peft widens each adapter's input to fp32, which autocast only narrows again."""
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False


@torch.no_grad()
def save_merged(
    adapted: Any, base: str, revision: str | None, out: Path, rounding: Rounding = round_to_nearest
) -> None:
    """A plain model, and beside it the adapter. In the same folder, transformers would apply it a second time.

    The base is written as it came, and then each adapted matrix over its own. So the merged ones are never in memory.
    """
    from peft.tuners.lora import Linear

    config, model = adapted.peft_config["default"], adapted.get_base_model()
    config.base_model_name_or_path, config.revision = base, revision
    config.target_modules = sorted(config.target_modules)
    adapted.save_pretrained(out / ADAPTER_FOLDER, save_embedding_layers=False)
    (out / ADAPTER_FOLDER / "README.md").unlink(missing_ok=True)
    inside = {module for layer in layers(model) for module in layer.modules()}
    adapters = {name: each for name, each in model.named_modules() if isinstance(each, Linear) and each in inside}
    for name, table in list(model.named_modules()):
        if layer := getattr(table, "token_adapter", None):
            # In place, where peft would copy the table.
            layer.base_layer.weight[layer.ids] = layer.trainable_tokens_delta["default"].to(layer.base_layer.weight)
            model.set_submodule(name, layer.base_layer)
    for name, adapter in adapters.items():
        model.set_submodule(name, adapter.base_layer)
    adapted.merge_and_unload().save_pretrained(out)
    overwrite(out, _merged(model, adapters, rounding))


def _merged(model: PreTrainedModel, adapters: dict[str, Any], rounding: Rounding) -> Iterator[tuple[str, torch.Tensor]]:
    """Under their names in the files. A layer's go together, since the files may hold several of them as one."""
    names = {module: name for name, module in model.named_modules()}
    for layer in layers(model):
        state = layer.state_dict(prefix=f"{names[layer]}.")
        for name in (name for name in adapters if f"{name}.weight" in state):
            weight = state[f"{name}.weight"]
            state[f"{name}.weight"] = rounding(adapters[name].get_delta_weight("default").add_(weight), weight.dtype)
        yield from revert_weight_conversion(model, state).items()


def _table_names(model: PreTrainedModel) -> list[str]:
    """peft follows a tie by itself."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embeddings] if embeddings.weight is head.weight else [embeddings, head]
    return [name for name, module in model.named_modules() if module in tables]
