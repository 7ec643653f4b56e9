import pytest

from lmkiln.recipe.loading import load_recipe
from lmkiln.runtime.errors import KilnError


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.clean": ["colapse_whitespace"]}, "Did you mean collapse_whitespace"),
        ({"data.min_chars": 9, "data.max_chars": 8}, "nothing would be kept"),
        ({"data.holdout.split": "test"}, "data.holdout.source"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(KilnError, match=message):
        load_recipe("coco", overrides)


@pytest.mark.parametrize("name", ["mine:fix", "mine.py:fix"])
def test_a_cleaner_is_looked_for_beside_its_recipe(tmp_path, name):
    (tmp_path / "mine.py").touch()
    (tmp_path / "recipe.yaml").write_text(f"data: {{clean: [ftfy, '{name}']}}")
    assert load_recipe(["coco", tmp_path / "recipe.yaml"]).data.clean == ["ftfy", f"{tmp_path / 'mine.py'}:fix"]
