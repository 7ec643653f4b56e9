import re

import pytest

from lmkiln.cli.app import app
from lmkiln.recipe.loading import load_recipe
from tests.docs.pages import PAGES, ROOT, recipes, tokens_of


def anchors(page):
    tokens = tokens_of(page)
    titles = (tokens[number + 1].content for number, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    inline = (child for token in tokens_of(page) for child in token.children or [])
    return [child.attrs.get("href") or child.attrs["src"] for child in inline if child.type in ("link_open", "image")]


@pytest.mark.parametrize("text", [text for page in PAGES for text, _ in recipes(page)])
def test_a_documented_recipe_is_valid(text, tmp_path):
    (tmp_path / "base.yaml").write_text("name: base\ndata: {source: texts/}")
    (tmp_path / "shown.yaml").write_text(text)
    assert load_recipe([tmp_path / "base.yaml", tmp_path / "shown.yaml"]).parts


def test_every_link_leads_to_a_file_and_a_heading():
    inner = [(page, *link.partition("#")[::2]) for page in PAGES for link in links(page) if "://" not in link]
    targets = [(page.name, page.parent / path if path else page, anchor) for page, path, anchor in inner]
    assert len(targets) > 50
    assert [each for each in targets if not each[1].exists() or (each[2] and each[2] not in anchors(each[1]))] == []


def test_the_readme_leads_to_every_page():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= set(links(ROOT / "README.md"))


def test_the_manual_names_every_command():
    table = (ROOT / "docs/running.md").read_text("utf-8")
    names = [command.callback.__name__ for command in app.registered_commands]
    names += [group.name for group in app.registered_groups]
    assert [name for name in names if not re.search(rf"`(lmkiln )?{name}\b", table)] == []
