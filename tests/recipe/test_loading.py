import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.recipe.loading import builtin_recipes, load_recipe, split_arguments
from lmkiln.recipe.reference import reference
from lmkiln.recipe.schema import Recipe
from lmkiln.runtime.errors import KilnError

PLAIN = "name: café\ndata:\n  source: texts/*.txt\ntrain:\n  lr: 1e-3\n"


@pytest.fixture
def write(tmp_path):
    def write(text, name="recipe.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def test_later_layers_merge_mappings_and_replace_lists(write):
    layer = write("data: {clean: [collapse_whitespace], holdout: {seed: 7}}")
    spec = load_recipe(["coco", layer], {"train.lr": 0.5})
    assert spec.data.clean == ["collapse_whitespace"]
    assert (spec.data.holdout.seed, spec.data.holdout.fraction, spec.train.lr, spec.train.warmup) == (7, 0.2, 0.5, 100)


def test_null_restores_the_default():
    spec = load_recipe(
        "coco", {"data.holdout.fraction": None, "prompt.conditions.aes.levels": ["a", "b", "c"], "sampling": None}
    )
    assert (spec.data.holdout.fraction, spec.sampling.no_repeat_ngram_size) == (0.05, 0)


def test_one_alternative_clears_the_others_and_a_new_source_its_checksum():
    spec = load_recipe("coco-captions", {"train.steps": 5, "model.depth": 2, "data.source": "/captions.json"})
    assert (spec.train.epochs, spec.model.pretrained, spec.data.sha256) == (None, None, None)
    assert load_recipe("demo", {"tokenizer.kind": "unigram"}).tokenizer.vocab_size is None
    assert load_recipe("demo", {"tokenizer.kind": "bpe"}).tokenizer.vocab_size is not None


def test_paths_are_relative_to_their_file_and_in_an_override_to_the_working_folder(write, tmp_path, monkeypatch):
    recipe = write(PLAIN + "model: {pretrained: ./base}", "recipes/one.yaml")
    monkeypatch.chdir(tmp_path)
    spec = load_recipe(recipe)
    assert (spec.data.source, spec.model.pretrained) == (f"{tmp_path}/recipes/texts/*.txt", f"{tmp_path}/recipes/base")
    spec = load_recipe(recipe, {"data.source": ["zip://a.txt::b.zip", "s3://b/c"], "model.pretrained": "owner/name"})
    assert (spec.data.source, spec.model.pretrained) == ([f"zip://a.txt::{tmp_path}/b.zip", "s3://b/c"], "owner/name")


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode(),
        f"\n\n---\n{PLAIN}\n".encode(),
    ],
)
def test_a_recipe_as_editors_save_it_reads_like_the_clean_one(write, saved):
    assert load_recipe(write(saved)) == load_recipe(write(PLAIN))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.lrr": 1}, "the overrides: there is no key train.lrr. Did you mean train.lr?"),
        ({"Train.lr": 1}, "Did you mean train?"),
        ({"lr": 1}, "Did you mean train.lr?"),
        ({"train.learning_rate": 1}, "Did you mean train.lr?"),
        ({"prompt.conditions.sim.colum": "x"}, "Did you mean prompt.conditions.sim.column?"),
        ({"train.stepz": None}, "Did you mean train.steps?"),
        ({"train.steps": 0}, "train.steps is 0, but should be greater than 0."),
        ({"train.steps": True}, "train.steps is True"),
        ({"train.lr": float("nan")}, "train.lr is nan"),
        ({"train.warmup": "soon"}, 'a number of steps, or a share such as "10%"'),
        ({"train.optimizer": "sgd"}, "should be 'adamw' or 'muon'"),
        ({"train.steps": 1, "train.epochs": 1}, "only one of epochs, steps and minutes"),
        ({"train": 3}, "train is 3, but should be a mapping of keys."),
        ({"data": None}, "data.source is missing"),
        ({"name": "a'b"}, "letters, digits"),
    ],
)
def test_a_mistake_names_the_key_and_the_way_out(overrides, message):
    with pytest.raises(KilnError) as raised:
        load_recipe("coco", overrides)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "name: twice\n", "line 6 is not valid YAML"),
        (PLAIN + "\tsteps: 1\n", "line 6 is not valid YAML"),
        (PLAIN + "modle: {}\n", r"recipe.yaml: there is no key modle. Did you mean model\?"),
        (PLAIN.encode("cp1252"), "UTF-8"),
        ("", "is not a recipe"),
        ("a: &a [*a]", "nested"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (
            "x0: &x0 [1]\n" + "".join(f"x{n + 1}: &x{n + 1} [{f'*x{n}, ' * 9}]\n" for n in range(12)),
            "over 100,000 values",
        ),
    ],
)
def test_a_broken_file_is_refused_with_its_place(write, text, message):
    with pytest.raises(KilnError, match=message):
        load_recipe(write(text))


def test_a_command_line_splits_into_recipes_and_yaml_values():
    words = ["coco", "train.lr=1e-3", "prompt.template={a}: {text}", "prompt.conditions.sim.levels=[no, yes]"]
    values = {"train.lr": 0.001, "prompt.template": "{a}: {text}", "prompt.conditions.sim.levels": ["no", "yes"]}
    assert split_arguments(words) == (["coco"], values)


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)
keys = st.sampled_from(
    [
        "name",
        "data",
        "data.source",
        "data.clean",
        "prompt",
        "prompt.template",
        "prompt.conditions.sim",
        "model.pretrained",
        "model.config",
        "train.warmup",
        "tokenizer.kind",
    ]
)


@given(st.dictionaries(keys | st.text(), values, max_size=3))
def test_any_overrides_give_a_recipe_or_a_clear_error(overrides):
    try:
        assert isinstance(load_recipe("coco", overrides), Recipe)
    except KilnError as error:
        assert str(error).startswith(("coco", "the overrides"))


def test_every_field_has_a_description():
    schema = Recipe.model_json_schema()
    sections = [schema, *schema["$defs"].values()]
    assert [
        name for section in sections for name, field in section["properties"].items() if "description" not in field
    ] == []


@pytest.mark.parametrize("name", builtin_recipes())
def test_a_built_in_recipe_loads_under_its_own_name(name):
    assert load_recipe(name, {"data.source": "builtin://captions"}).name == name


def test_a_recipe_error_comes_before_any_heavy_import():
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-c",
        "from lmkiln.cli.app import main; main()",
        "train",
        "demo",
        "train.lrr=1",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 1
    assert "Did you mean train.lr?" in done.stderr
    assert "Traceback" not in done.stderr
    assert "pydantic" in imported
    assert not imported & {"prefect", "mlflow", "torch", "pyarrow"}


def test_the_documented_keys_are_the_schemas():
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    assert page.endswith(reference()), "run: python -m lmkiln.recipe.reference docs/recipes.md"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.compile=!!bool maybe", "not valid YAML: 'maybe' does not suit its tag"),
        ("train.lr=%YAML 1.7\n--- a", "not valid YAML"),
        ('prompt.template="\\ud800{text}"', "not valid Unicode"),
        ("prompt.template=\udcff{text}", "not valid Unicode"),
        ("model.config" + ".a" * 2000 + "=1", "nested over 32 deep"),
        ("model.config.limit=[0, .inf]", "only texts, finite numbers"),
        ('data.source="~\\0"', "no path can hold a zero byte"),
        ("x" * 5000, "neither a file nor a built-in recipe"),
        ("~nobody-at-all/recipe.yaml", "neither a file nor a built-in recipe"),
    ],
    ids=range(9),
)
def test_odd_arguments_are_explained(argument, message):
    with pytest.raises(KilnError, match=message):
        load_recipe(*split_arguments(["demo", argument]))


TYPED = ["batch #2", "#2", "&a b", "*.txt", "!x", "a: b", "- a", "? a", "|", "> a", "--- a", "%a", "{a}", "[old] texts"]
TYPED += ["007", "1.10", "1e3", "0x10", "1_000", "true", "~", "Null", "nullable", " a ", "a\nb", "'tis", '"a" or "b"']


@pytest.mark.parametrize("key", ["data.source", "data.holdout.source", "data.revision", "prompt.conditions.a.column"])
def test_text_on_a_command_line_stands_as_typed(key):
    assert [split_arguments(["demo", f"{key}={text}"])[1][key] for text in TYPED] == TYPED


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("data.source=[2024, 007, 'a #1']", ["2024", "007", "a #1"]),
        ("data.source='[old]'", "[old]"),
        ("data.text=[old]", "[old]"),
        ('data.separator="\\n#"', "\n#"),
        ("data.text=null", None),
        ("data={revision: 1.10, min_chars: 10}", {"revision": "1.10", "min_chars": 10}),
        ("model.config.note=run #2", "run #2"),
        ("train.steps=10 #00", "10 #00"),
        ("data.header=false", False),
    ],
)
def test_lists_quotes_and_other_types_are_yaml_that_loses_nothing(argument, expected):
    assert list(split_arguments(["demo", argument])[1].values()) == [expected]


def test_text_in_a_file_keeps_its_digits(tmp_path):
    (path := tmp_path / "a.yaml").write_text("name: 007\ndata: {source: hf://a/b, revision: 1.10, min_chars: 10}")
    recipe = load_recipe(path)
    assert (recipe.name, recipe.data.revision, recipe.data.min_chars) == ("007", "1.10", 10)


def test_what_looks_like_a_date_stays_text():
    assert load_recipe(*split_arguments(["demo", "name=2025-01-31"])).name == "2025-01-31"


def test_a_holdout_that_is_another_split_goes_with_its_source(tmp_path):
    assert load_recipe("music", {"data.text": "events"}).data.holdout.split == "test"
    own = load_recipe("music", {"data.source": "mine.jsonl", "data.holdout.group_by": "piece"}).data.holdout
    assert (own.source, own.split, own.group_by) == (None, None, "piece")
    (tmp_path / "apart.yaml").write_text("name: a\ndata: {source: s3://b/train, holdout: {source: s3://b/test}}")
    assert load_recipe(tmp_path / "apart.yaml", {"data.source": "s3://b/more"}).data.holdout.source == "s3://b/test"
