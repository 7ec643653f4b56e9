"""The card's header, from which the Hub links, filters and licenses a model."""

from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from lmkiln.errors import KilnError
from lmkiln.publishing.public_recipe import HIDDEN, public_recipe
from lmkiln.publishing.release import CARD_FILE, SCORE_NAMES, Release
from lmkiln.recipe.publishing import Publishing
from lmkiln.recipe.yaml_text import parse_yaml
from lmkiln.sources.hub_files import HUB_URL
from lmkiln.sources.repos import resolve_repo

Metadata = dict[str, Any]
LICENSE_KEYS = ("license", "license_name", "license_link")


def card_metadata(release: Release, settings: Publishing, title: str) -> Metadata:
    recipe = public_recipe(release.recipe)
    base, datasets = recipe.get("model", {}).get("pretrained", HIDDEN), _hub_datasets(recipe.get("data", {}))
    results = [_result(key, value) for key, value in release.scores.items()]
    found = {
        "base_model": None if base == HIDDEN else base.removeprefix("hf://"),
        "datasets": list(dict.fromkeys([*datasets, *settings.datasets])) or None,
        "tags": [*settings.tags, *(["lmkiln"] if release.recipe else [])] or None,
    }
    inherited = {} if settings.license else _base_license(release.recipe.get("model", {}))
    fixed = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    scored = {"model_name": title, "eval_results": results} if results else {}
    metadata: Metadata = fixed | inherited | settings.metadata | found | scored
    return ModelCardData(**metadata).to_dict()


def read_card(path: Path) -> tuple[Metadata, str]:
    """The header, and the text below it."""
    content = path.read_text("utf-8-sig", errors="replace")
    if not (header := REGEX_YAML_BLOCK.search(content)):
        return {}, content
    metadata = parse_yaml(header[2], f"The header of {path}")
    return metadata if isinstance(metadata, dict) else {}, content[header.end() :]


def _result(key: str, value: float) -> EvalResult:
    text: Metadata = {"dataset_type": "holdout", "dataset_name": "Held-out text"}
    return EvalResult(
        task_type="text-generation", metric_type=key, metric_value=round(value, 4), metric_name=SCORE_NAMES[key], **text
    )


def _hub_datasets(data: dict[str, Any]) -> list[str]:
    sources = data.get("source", [])
    urls = map(HUB_URL.fullmatch, [sources] if isinstance(sources, str) else sources)
    return [url["repo"] for url in urls if url and url["type"] == "dataset"]


def _base_license(model: dict[str, Any]) -> Metadata:
    location = model.get("pretrained")
    if not location or (Path(location).is_absolute() and not Path(location).exists()):
        return {}
    try:
        base = resolve_repo(location, model.get("revision"))
        metadata = read_card(base.fetch([CARD_FILE]) / CARD_FILE)[0] if CARD_FILE in base.files else {}
    except KilnError as error:
        raise KilnError(f"The base model's licence cannot be read. {error}\nOr state one in publish.license.") from None
    inherited = {key: metadata[key] for key in LICENSE_KEYS if metadata.get(key)}
    # A bare file name means a file of the base's own repo.
    if "://" not in (link := str(inherited.get("license_link", "://"))):
        del inherited["license_link"]
        if base.commit:
            inherited["license_link"] = f"https://huggingface.co/{base.name}/blob/{base.commit}/{link}"
    return inherited
