"""The export step, for a recipe with export.gguf: registered versions get their GGUF and Modelfile.

Like registering, it is an effect, so MLflow is asked whether it is done.
"""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lmkiln.exports.gguf_export import exported_gguf, gguf_name
from lmkiln.pipeline.context import step
from lmkiln.recipe.schema import Recipe
from lmkiln.runtime.errors import KilnError
from lmkiln.store.opening import open_store
from lmkiln.store.stage import Unhashed, WouldBuild, is_dry_run

if TYPE_CHECKING:
    from lmkiln.pipeline.registration import Registered
    from lmkiln.tracking.registry import MlflowClient, ModelVersion

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exported:
    file: Path | None
    """The GGUF of this run's own model."""
    cached: bool


def check_exporting(spec: Recipe) -> None:
    """What the recipe alone shows. The rest is checked once there is a tokenizer."""
    if spec.export.gguf and (spec.model.architecture or spec.tokenizer.kind):
        from lmkiln.exports.gguf_architectures import check_model_type
        from lmkiln.exports.gguf_vocabulary import check_kind

        if spec.model.architecture:
            check_model_type(spec.model.architecture)
        check_kind({"unigram": "Unigram", "whitespace": "WordLevel"}.get(str(spec.tokenizer.kind), "BPE"))


@step("export", lambda result: str(result.file or "the champion's GGUF"))
def export(registered: "Registered | None", spec: Recipe) -> Exported:
    """Also for a champion from before the recipe asked for it, since the champion is what is used and published."""
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.registry import CHECKSUM_TAG, champion_of, has_gguf

    quantize, result = str(spec.export.gguf), Exported(None, cached=True)
    with open_store().lock("register", spec.name), connection() as client:
        if registered:
            result = _attach(client, client.get_model_version(spec.name, str(registered.version)), quantize)
        champion = champion_of(client, spec.name)
        if champion and CHECKSUM_TAG in champion.tags and not has_gguf(client, champion, quantize):
            try:
                result = Exported(result.file, _attach(client, champion, quantize).cached)
            except KilnError as error:
                log.warning("The champion, version %s, gets no GGUF. %s", champion.version, error)
    return result


def _attach(client: "MlflowClient", version: "ModelVersion", quantize: str) -> Exported:
    from lmkiln.tracking.registry import CHECKSUM_TAG, has_gguf, model_folder, set_gguf

    files = exported_gguf(version.tags[CHECKSUM_TAG], quantize, Unhashed(partial(model_folder, client, version)))
    if not (was_there := has_gguf(client, version, quantize)):
        if is_dry_run():
            raise WouldBuild(f"version {version.version} lacks its GGUF")
        set_gguf(client, version, quantize, files)
    return Exported(files.path / gguf_name(quantize), files.cached and was_there)
