"""Recipes, overrides and templates. They are only parsed: no source is opened, and no cleaner is looked for."""

import json
from functools import cache

import pyarrow as pa

from lmkiln.data.templates import PromptFormat
from lmkiln.recipe.helibrunna import TYPES, import_helibrunna
from lmkiln.recipe.loading import builtin_recipes, load_recipe, split_arguments
from lmkiln.recipe.mistakes import _all_keys
from lmkiln.recipe.schema import Recipe
from lmkiln.recipe.yaml_text import format_yaml, parse_yaml
from tests.fuzz.mutations import SCALARS, odd_value, spoil_bytes, spoil_tree

KEYS = list(_all_keys(Recipe))
NAMES = sorted({key.rpartition(".")[2] for key in KEYS})
YAML_WORDS = [
    *rb"[ ] { } , ? : - | > # ' ` @ % &a *a &b *b <<: ! !! !x --- ... = ~ 9 1_ 0x 0o8 1:30 2020-13-45".split(),
    *rb""" " \ \ud800 \x \U99999999 .nan -.inf """.split(),
    *(b" !!%s " % tag for tag in b"binary set omap pairs int float bool timestamp map seq null merge".split()),
    *(b": ", b"\n", b"\r", b"\t", b"\0", b"\n  ", b"? [a]: ", b"? {a: b}\n", b" &a [*a] ", b"\n<<: "),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"%YAML 1.1\n---\n", b"%YAML 3.9\n---\n", b"%YAML 1.7\n---\n"),
]
TEMPLATE_WORDS = [
    *("{", "}", "{{", "}}", "{text}", "{a}", "{}", "{0}", "{a.b}", "{a[0]}", "{a[}", "{a!r}", "{a:>9}", "{a:{b}}"),
    *("!", ":", "[", "\0", "\n", " ", "é", "<|x|>", "\ud800"),
]
HELIBRUNNA = {
    "training": {"model_name": "m", "batch_size": 8, "gradient_accumulation_steps": 2, "lr": 0.001, "num_epochs": 1}
    | {"lr_warmup_steps": "10%", "lr_decay_factor": 0.1, "amp_precision": "bfloat16", "save_every_step": 5},
    "description": "Tunes",
    "dataset": {"hugging_face_id": "a/b"},
    "tokenizer": {"type": "whitespace"},
}


@cache
def _examples():
    return [path.read_bytes() for path in builtin_recipes().values()]


def _as_yaml(rng, tree):
    text = format_yaml(tree).encode()
    return spoil_bytes(rng, text, YAML_WORDS) if rng.random() < 0.2 else text


def _load(recipes, overrides=None):
    """A recipe that is accepted can be stored, and means the same when it is read again."""
    spec = load_recipe(recipes, overrides)
    assert Recipe.model_validate(json.loads(spec.model_dump_json(exclude_unset=True))) == spec
    return spec


def recipes(rng, folder):
    text = rng.choice(_examples())
    if rng.random() < 0.5:
        text = spoil_bytes(rng, text, YAML_WORDS)
    else:
        text = _as_yaml(rng, spoil_tree(rng, parse_yaml(text, "an example"), keys=NAMES))
    (folder / "recipe.yaml").write_bytes(text)
    return lambda: _load(folder / "recipe.yaml")


def overrides(rng, folder):
    words = []
    for key in rng.choices([*KEYS, "model.config.a", "prompt.conditions.sim.levels"], k=rng.choice([1, 1, 2, 4])):
        value = odd_value(rng, keys=NAMES)
        word = f"{key}={value if rng.random() < 0.5 else format_yaml(value)}".encode(errors="replace")
        words.append(spoil_bytes(rng, word, [*YAML_WORDS, b".", b".a"]) if rng.random() < 0.4 else word)
    # As Python gets them from a shell.
    arguments = ["demo", *(word.decode(errors="surrogateescape") for word in words)]
    (folder / "arguments.json").write_text(json.dumps(arguments))
    if rng.random() < 0.2:
        given = {rng.choice(KEYS): odd_value(rng, keys=NAMES)}
        (folder / "arguments.json").write_text(ascii(given))
        return lambda: _load("demo", given)
    return lambda: _load(*split_arguments(arguments))


def templates(rng, folder):
    parts = [*rng.choices(TEMPLATE_WORDS, k=rng.randrange(5)), "{text}"]
    template = "".join(rng.sample(parts, len(parts)))
    (folder / "template.json").write_text(json.dumps(template))

    def render():
        prompt_format = PromptFormat(
            _load([], {"name": "t", "data.source": "t.csv", "prompt.template": template}).prompt.template
        )
        cells = {"text": ["{a}"]} | {f"column:{name}": ["{text}"] for name in prompt_format.columns}
        batch = pa.record_batch({name: pa.array(values, pa.large_string()) for name, values in cells.items()})
        assert "{a}" in prompt_format.render(batch)[0].as_py()

    return render


def helibrunna(rng, folder):
    name, kind = rng.choice(list(TYPES.items()))
    model = dict.fromkeys([kind.depth, *kind.config.values(), "fc_scale"], 4) | {"type": name, "slstm_at": "all"}
    model |= {"tags": "a, b", "languages": ["en"]}
    model = {key: value for key, value in model.items() if not key.endswith(("bias", "act", "tying", "ings", "ion"))}
    (folder / "job.yaml").write_bytes(_as_yaml(rng, spoil_tree(rng, HELIBRUNNA | {"model": model}, SCALARS)))
    return lambda: format_yaml(import_helibrunna([folder / "job.yaml"]).recipe)
