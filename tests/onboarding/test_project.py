import json
import subprocess
from pathlib import Path

import jsonschema
import pytest

import lmkiln
from lmkiln.recipe.loading import builtin_recipes, load_recipe
from lmkiln.recipe.yaml_text import parse_yaml

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("folder", "name"), [("my: stories!", "my-stories"), ("2026", "2026"), ("物語", "model")])
def test_a_new_project_has_a_valid_recipe_and_the_checkouts_settings(tmp_path, folder, name):
    project = Path(lmkiln.init(tmp_path / folder)["folder"])
    spec = load_recipe(project / "recipe.yaml")
    assert (spec.name, Path(spec.data.source)) == (name, project / "data")
    assert (project / "prefect.toml").read_text() == (ROOT / "prefect.toml").read_text()
    ours, theirs = (parse_yaml((each / "prefect.yaml").read_bytes(), "") for each in (project, ROOT))
    assert (ours["pull"], ours["definitions"]["train"]) == (theirs["pull"], theirs["definitions"]["train"])
    assert (project / ".env").stat().st_mode & 0o077 == 0


def test_a_users_files_are_kept_and_git_ignores_credentials_and_state(tmp_path):
    (tmp_path / "recipe.yaml").write_text("mine")
    (tmp_path / ".gitignore").write_bytes(b"\xef\xbb\xbf/.lmkiln/\r\n*.log")
    assert lmkiln.init(tmp_path)["kept"] == ["recipe.yaml"]
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    lmkiln.init(tmp_path)
    assert before == {path: path.read_bytes() for path in before} and before[tmp_path / "recipe.yaml"] == b"mine"
    script = "git init -q && git check-ignore .env .lmkiln/store a.log recipe.yaml"
    assert subprocess.getoutput(f"cd {tmp_path} && {script}").split() == [".env", ".lmkiln/store", "a.log"]
    with pytest.raises(lmkiln.KilnError, match="Cannot write"):
        lmkiln.init(tmp_path / "recipe.yaml")


def test_an_editor_accepts_our_recipes_and_layers_and_marks_mistakes(tmp_path):
    lmkiln.init(tmp_path)
    named = (tmp_path / "recipe.yaml").read_text().partition("$schema=")[2].split()[0]
    editor = jsonschema.Draft202012Validator(json.loads((tmp_path / named).read_bytes()))
    for path in [tmp_path / "recipe.yaml", *builtin_recipes().values()]:
        editor.validate(parse_yaml(path.read_bytes(), path.name))
    editor.validate({"model": None, "train": {"seed": None}, "publish": {"languages": "en"}})
    assert not any(map(editor.is_valid, [{"train": {"step": 3}}, {"train": {"optimizer": "sgd"}}]))
