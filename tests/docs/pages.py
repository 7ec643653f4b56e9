"""The code blocks of the README and the manual."""

from pathlib import Path

from markdown_it import MarkdownIt

from lmkiln.recipe.schema import Recipe
from lmkiln.recipe.yaml_text import parse_yaml

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def blocks(page, *languages):
    return [each.content for each in tokens_of(page) if each.type in ("fence", "code_block") and each.info in languages]


def recipes(page):
    """Whole ones, which have a name, and parts of one."""
    shown = (text for text in blocks(page, "yaml") if text.partition(":")[0] in Recipe.model_fields)
    return [(text, parse_yaml(text, page.name)) for text in shown]


def commands(page):
    lines = (line for block in blocks(page, "sh", "") for line in block.splitlines())
    return [line for line in lines if line.startswith(("lmkiln ", "prefect deployment run "))]
