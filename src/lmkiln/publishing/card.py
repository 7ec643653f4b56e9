"""The model card. It holds no time, so one model always gets the same one."""

import re
from pathlib import Path

from huggingface_hub import CardData

from lmkiln.corpus.framing import WITHHELD, Framing
from lmkiln.publishing.metadata import LICENSE_KEYS, Metadata, card_metadata, read_card
from lmkiln.publishing.public_recipe import public_recipe
from lmkiln.publishing.release import CARD_FILE, SCORE_NAMES, Release
from lmkiln.publishing.usage import usage_example
from lmkiln.recipe.publishing import Publishing
from lmkiln.recipe.yaml_text import format_yaml


def model_card(release: Release, folder: Path, repo: str, settings: Publishing) -> bytes:
    if (own := folder / CARD_FILE).exists():
        return _own_card(own, settings)
    title = repo.partition("/")[2]
    metadata, framing = card_metadata(release, settings, title), release.framing(folder)
    sections = [
        f"# {title}",
        *filter(None, [(settings.description or "").strip()]),
        _origin(release, metadata),
        "## Usage",
        _fenced(usage_example(folder, framing, repo), "python"),
        *_prompt(framing),
        *_scores(release),
        *(["## Recipe", _fenced(format_yaml(public_recipe(release.recipe)), "yaml")] if release.recipe else []),
    ]
    return with_header(metadata, "\n" + "\n\n".join(sections) + "\n").encode()


def with_header(metadata: Metadata, text: str) -> str:
    """In the client's YAML, which quotes the language `no`."""
    return f"---\n{CardData(**metadata).to_yaml()}\n---\n{text}"


def _own_card(path: Path, settings: Publishing) -> bytes:
    """A folder's author has written one, which changes only where they ask."""
    if not settings.metadata:
        return path.read_bytes()
    metadata, text = read_card(path)
    kept = {key: value for key, value in metadata.items() if not (settings.license and key in LICENSE_KEYS)}
    return with_header(kept | settings.metadata, text).encode()


def _origin(release: Release, metadata: Metadata) -> str:
    if not release.recipe:
        return "A causal language model for transformers."
    base = f"`{metadata['base_model']}`" if "base_model" in metadata else "an unpublished model"
    how = f"fine-tuned from {base}" if release.recipe.get("model", {}).get("pretrained") else "trained from scratch"
    return f"Version {release.version} of `{release.recipe['name']}`, a causal language model {how} with lmkiln."


def _prompt(framing: Framing) -> list[str]:
    if framing.system == WITHHELD:
        return ["The model was trained with one system message, which is part of its data and is not published."]
    if not framing.template:
        return []
    levels = ["The conditions take these levels.", _fenced(format_yaml(framing.levels), "yaml")]
    introduction = "The model writes `{text}` in this template. Leave the last space off a prompt."
    withheld = ["A condition whose levels are not listed takes values of the training data, which are not published."]
    return [
        *(introduction, _fenced(framing.template, "text")),
        *(levels if framing.levels else []),
        *(withheld if framing.conditions.keys() - framing.levels else []),
    ]


def _scores(release: Release) -> list[str]:
    if not release.scores:
        return []
    rows = [f"| {SCORE_NAMES[key]} | {value:.4f} |" for key, value in release.scores.items()]
    table = "\n".join(["| Score | Value |", "| --- | --- |", *rows])
    return ["## Scores", "On text that was kept out of training. Lower is better.", table]


def _fenced(code: str, language: str) -> str:
    """The fence is longer than any inside."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"
