"""What lmkiln takes from its libraries beyond their documented interfaces. A test here fails when one has moved."""

import ast
import inspect
import pkgutil
import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    str(path.relative_to(ROOT)).removeprefix("src/lmkiln/"): path.read_text()
    for folder in ("src", "flows", "tasks")
    for path in (ROOT / folder).rglob("*.py")
}
# Each name, the one file that uses it, and the parameters that it must still have.
PRIVATE = {
    "huggingface_hub.utils._xet:abort_xet_session": ("sources/hub.py", ""),
    "mlflow.server.fastapi_app:create_fastapi_app": ("orchestration/service_process.py", ""),
    "mlflow.server.handlers:initialize_backend_stores": (
        "orchestration/service_process.py",
        "backend_store_uri registry_store_uri default_artifact_root",
    ),
    "prefect.events.worker:EventsWorker.drain_all": ("orchestration/foreground.py", ""),
    "prefect.flow_engine:run_flow": ("orchestration/foreground.py", "flow flow_run parameters"),
    "prefect.server.api.server:create_app": ("orchestration/service_process.py", "final"),
    "prefect.workers.process:ProcessWorker.get_and_submit_flow_runs": ("orchestration/worker.py", ""),
    "prefect.workers.process:ProcessWorker.sync_with_backend": ("orchestration/worker.py", ""),
    "torch.cpu:_is_amx_tile_supported": ("models/devices.py", ""),
    "torch.cpu:_is_avx512_bf16_supported": ("models/devices.py", ""),
    **{f"torch:_foreach_{name}_": ("training/optimizer.py", "") for name in ("add", "div", "lerp", "mul")},
    "torch.nn:Module._parameters": ("models/frozen.py", ""),
    "transformers:PreTrainedConfig._attn_implementation": ("models/attention.py", ""),
}


def underscored_names(text):
    """Attributes of anything but the object itself, and parts of what is imported from a library."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()", "os"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] not in sys.stdlib_module_names:
            yield from [*node.module.split("."), *(each.name for each in node.names)]


def test_every_underscored_name_is_listed_and_used_in_one_file():
    users, listed = defaultdict(set), {}
    for file, text in SOURCES.items():
        # A named tuple's methods are public.
        for name in filter(re.compile(r"_(?!_|asdict$|replace$|fields$)").match, underscored_names(text)):
            users[name].add(file)
    for name, (file, _) in PRIVATE.items():
        listed |= {part: {file} for part in re.split(r"[.:]", name) if part.startswith("_")}
    assert users == listed


def test_a_module_takes_its_weights_from_its_own_dict():
    import torch

    (layer := torch.nn.Linear(1, 1))._parameters["weight"] = stand_in = torch.ones(1, 1)
    assert layer.weight is stand_in


@pytest.mark.parametrize("name", sorted(PRIVATE.keys() - {"torch.nn:Module._parameters"}))
def test_a_private_name_is_where_it_was(name):
    found, (file, parameters) = pkgutil.resolve_name(name), PRIVATE[name]
    assert re.split(r"[.:]", name)[-1] in SOURCES[file]
    assert not parameters or set(parameters.split()) <= inspect.signature(found).parameters.keys()


def test_the_settings_that_we_assign_are_still_read():
    """Assigning to an attribute that has moved would raise nothing."""
    import datasets
    import s3fs
    from ruamel.yaml import YAML

    assert hasattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS")
    assert hasattr(s3fs.S3FileSystem, "retries")
    assert hasattr(YAML(typ="safe", pure=True).representer, "sort_base_mapping_type_on_output")


def test_the_forward_methods_that_we_replace_take_the_same_arguments():
    from transformers.models.mamba.modeling_mamba import MambaMixer
    from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

    def leading(function, count):
        return list(inspect.signature(function).parameters)[1 : count + 1]

    assert leading(MambaMixer.forward, 3) == ["hidden_states", "cache", "attention_mask"]
    assert leading(Qwen3DecoderLayer.forward, 1) == ["hidden_states"]
    assert {"attention_mask", "position_embeddings"} <= inspect.signature(Qwen3DecoderLayer.forward).parameters.keys()
