"""GGUF as an export format, and as the cached stages of a recipe that asks for it. Heavy imports wait."""

from collections.abc import Callable
from pathlib import Path

from lmkiln.data.templates import load_prompt_format
from lmkiln.models.files import fetch_model, tokenizer_folder
from lmkiln.recipe.model import Shape
from lmkiln.sources.repos import Repo, resolve_repo
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.stage import Unhashed, stage
from lmkiln.tokenizer.definition import read_json

MODELFILE = "Modelfile"


def gguf_name(quantize: str) -> str:
    return f"model-{quantize}.gguf"


def export_gguf(model: Repo, out: Path, quantize: str = "f16") -> None:
    from lmkiln.exports.gguf_file import write_gguf

    write_gguf(fetch_model(model), tokenizer_folder(model), out / gguf_name(quantize), out / MODELFILE, quantize)


@stage("gguf", version=1)
def exported_gguf(model: str, quantize: str, fetch: Unhashed[Callable[[], Path]], *, out: Path) -> Counts:
    """`model` is the checksum of the folder that `fetch` gives."""
    export_gguf(resolve_repo(str(fetch.value())), out, quantize)
    return {}


# A stage, so that a cached run need not import transformers.
@stage("check-gguf", version=1)
def check_convertible(tokens: Artifact, tokenizer: Artifact, start: Repo | None, shape: Shape, *, out: Path) -> Counts:
    """Refuses the model that training would make of these, unless it converts."""
    from lmkiln.exports.gguf_file import Conversion

    if start:
        config = read_json(start.fetch(["config.json"]) / "config.json")
        config = config.get("text_config") or config
    else:
        from lmkiln.models.architectures import DEFAULT_ARCHITECTURE, config_class, config_values

        architecture = shape.architecture or DEFAULT_ARCHITECTURE
        values = config_values(architecture, shape.depth or 2, shape.context_length or 256, shape.config)
        config = config_class(architecture)(**values).to_dict()
    Conversion.of(config, tokenizer.path, load_prompt_format(tokens.path))
    return {}
