"""The model card: its header, its recipe as strangers may see it, and an example that needs only transformers.

It holds no time, so one model always gets the same one.
"""

import json
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from huggingface_hub import CardData, EvalResult, HfApi, ModelCardData
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from markdown_it import MarkdownIt

from lmkiln.data.templates import PROMPT_FORMAT_FILE, WITHHELD, PromptFormat, opening_id
from lmkiln.evaluation.reference import GREETING
from lmkiln.publishing.release import CARD_FILE, SCORE_NAMES, Release
from lmkiln.recipe.prompt import TEXT, Placeholder, parse_template
from lmkiln.recipe.schema import Publishing
from lmkiln.recipe.training import Execution
from lmkiln.recipe.yaml_text import format_yaml, parse_yaml
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import printable_lines
from lmkiln.runtime.redaction import without_secrets
from lmkiln.sources.hub_datasets import HUB_URL
from lmkiln.sources.repos import resolve_repo
from lmkiln.tokenizer.encoder import load_encoder

SECTIONS = ("name", "data", "prompt", "tokenizer", "model", "train", "sampling", "retrain")
# The model's own wording, which may well look like a path.
WORDING = ("prompt", "separator", "delimiter", "chat_template", "pattern", "special_tokens")
HIDDEN = "(not published)"
_PLACE = re.compile(r"^[/~]|://|::")
_PUBLIC_PLACE = re.compile(r"(hf|builtin)://(?!.*(::|\?))")

Metadata = dict[str, Any]
LICENSE_KEYS = ("license", "license_name", "license_link")

# Those that need a word beside the usual files of transformers.
NOTABLE_FILES = {
    "*.gguf": "the model for llama.cpp and Ollama",
    "*Modelfile": "the template and the sampling settings, for `ollama create`",
    "adapter/adapter_model.safetensors": "the LoRA adapter alone, for peft",
    PROMPT_FORMAT_FILE: "the prompt's format, for `lmkiln generate`",
}

NEW_TOKENS = 64
# Our sLSTM models, which transformers does not know.
OWN_ARCHITECTURES = {"xlstm_slstm": "import lmkiln.models.slstm  # needs lmkiln[xlstm]"}


def public_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """Even a bare URL can name a private host or hold a key in its path, so only the Hub's are shown."""
    shown = {name: _hiding_places(recipe[name], name) for name in SECTIONS if name in recipe}
    shown["train"] = {key: value for key, value in shown.get("train", {}).items() if key not in Execution.model_fields}
    return {name: value for name, value in shown.items() if value}


def _hiding_places(value: Any, key: str) -> Any:
    if key in WORDING:
        return value
    if isinstance(value, dict):
        return {name: _hiding_places(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_hiding_places(item, key) for item in value]
    return HIDDEN if isinstance(value, str) and _PLACE.search(value) and not _PUBLIC_PLACE.match(value) else value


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
    if parts := data.get("mix"):
        return [name for part in parts.values() for name in _hub_datasets(part)]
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
            inherited["license_link"] = hub_page(f"{base.name}/blob/{base.commit}/{link}")
    return inherited


def hub_page(path: str) -> str:
    return without_secrets(f"{HfApi().endpoint}/{quote(path)}")


def linked_files(card: Path) -> set[str]:
    """Those of its own repo that a card links to or shows, in Markdown or in HTML."""
    links = re.findall(r"""(?:href|src)=["']([^"']+)""", MarkdownIt().render(read_card(card)[1]))
    paths = (link.path for link in map(urlsplit, links) if not (link.scheme or link.netloc))
    return {unquote(path).removeprefix("./").rstrip("/") for path in paths if path and not path.startswith("/")}


def usage_example(folder: Path, prompt_format: PromptFormat, repo: str) -> str:
    config = json.loads((folder / "config.json").read_bytes())
    context_length = config.get("max_position_embeddings") or config.get("n_positions")
    room = f"min({NEW_TOKENS}, {context_length} - length)" if context_length else NEW_TOKENS
    lines = [
        *filter(None, [OWN_ARCHITECTURES.get(config.get("model_type"))]),
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "",
        f"repo = {_literal(repo)}",
        "tokenizer = AutoTokenizer.from_pretrained(repo)",
        "model = AutoModelForCausalLM.from_pretrained(repo)",
        "",
        *(_chat_inputs(folder, prompt_format) if prompt_format.is_chat else _text_inputs(folder, prompt_format)),
        "length = inputs.input_ids.shape[1]",
        f"output = model.generate(**inputs, max_new_tokens={room})",
        "print(tokenizer.decode(output[0, length:], skip_special_tokens=True))",
    ]
    return "\n".join(lines)


def _chat_inputs(folder: Path, prompt_format: PromptFormat) -> list[str]:
    needs_system = prompt_format.system == WITHHELD and not load_encoder(folder).chat_template.has_default_system
    system = '{"role": "system", "content": "The system message"}, ' if needs_system else ""
    return [
        f'messages = [{system}{{"role": "user", "content": {_literal(GREETING)}}}]',
        # transformers 4 gives only the ids unless it is asked for a dict.
        'options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}',
        "inputs = tokenizer.apply_chat_template(messages, **options)",
    ]


def _text_inputs(folder: Path, prompt_format: PromptFormat) -> list[str]:
    if not (prompt := _example_prompt(prompt_format)):
        return [
            f"prompt = {_opening(folder)}  # add the start of a text, for the model to continue",
            'inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")',
        ]
    encoder = load_encoder(folder)
    opens = any(prompt.startswith(token) and id_ == encoder.start_id for token, id_ in encoder.special_ids.items())
    return [
        f"prompt = {_literal(prompt)}",
        f'inputs = tokenizer(prompt, {"add_special_tokens=False, " * opens}return_tensors="pt")',
    ]


def _opening(folder: Path) -> str:
    """A base may name a start token that its tokenizer does not add, and that training then did not see."""
    if not (folder / PROMPT_FORMAT_FILE).exists():
        return "tokenizer.bos_token or tokenizer.eos_token"
    encoder = load_encoder(folder)
    return _literal(encoder.decode([opening_id(encoder)]))


def _example_prompt(prompt_format: PromptFormat) -> str:
    """Each condition at its last level, any other placeholder as its name. The last space belongs to the text."""
    parts = parse_template(prompt_format.template or "{text}")
    before = parts[: parts.index(Placeholder(TEXT))]
    filled = (
        part if isinstance(part, str) else prompt_format.levels.get(part.name, [part.name])[-1] for part in before
    )
    return "".join(filled).rstrip(" ")


def _literal(text: str) -> str:
    """JSON's strings are Python's too."""
    return json.dumps(text, ensure_ascii=False)


def model_card(release: Release, folder: Path, repo: str, settings: Publishing, files: Collection[str] = ()) -> bytes:
    if (own := folder / CARD_FILE).exists():
        return _own_card(own, settings)
    title = repo.partition("/")[2]
    metadata, prompt_format = card_metadata(release, settings, title), release.prompt_format(folder)
    sections = [
        f"# {title}",
        *filter(None, [(settings.description or "").strip()]),
        _origin(release, metadata),
        "## Usage",
        _fenced(usage_example(folder, prompt_format, repo), "python"),
        *_sample(release.reference.greeting),
        *_prompt(prompt_format),
        *_files(files, repo),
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
    base = f"[`{name}`]({hub_page(name)})" if (name := metadata.get("base_model")) else "an unpublished model"
    how = f"fine-tuned from {base}" if release.recipe.get("model", {}).get("pretrained") else "trained from scratch"
    return f"Version {release.version} of `{release.recipe['name']}`, a causal language model {how} with lmkiln."


def _sample(answer: str | None) -> list[str]:
    turns = printable_lines(f"User: {GREETING}\nAssistant: {answer}")
    return [] if answer is None else ["## Sample", _fenced(turns, "text")]


def _prompt(prompt_format: PromptFormat) -> list[str]:
    if prompt_format.system == WITHHELD:
        return ["The model was trained with one system message, and expects it at the start of a chat."]
    if not prompt_format.template:
        return []
    levels = ["The conditions take these levels.", _fenced(format_yaml(prompt_format.levels), "yaml")]
    introduction = "The model writes `{text}` in this template. Leave the last space off a prompt."
    withheld = ["A condition whose levels are not listed takes values of the training data, which are not published."]
    return [
        *(introduction, _fenced(prompt_format.template, "text")),
        *(levels if prompt_format.levels else []),
        *(withheld if prompt_format.conditions.keys() - prompt_format.levels else []),
    ]


def _files(files: Collection[str], repo: str) -> list[str]:
    lines = [
        f"- [`{name}`]({hub_page(f'{repo}/blob/main/{name}')}): {use}"
        for pattern, use in NOTABLE_FILES.items()
        for name in sorted(files)
        if fnmatchcase(name, pattern)
    ]
    return ["## Files", "\n".join(lines)] if lines else []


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
