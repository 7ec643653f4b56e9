"""lmkiln inspect."""

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lmkiln.cli.arguments import JsonOption, RecipeArguments, print_json, print_styled
from lmkiln.runtime.formatting import printable, printable_lines

if TYPE_CHECKING:
    from lmkiln.tokenizer.encoder import Encoder

SHOWN_CHARS = 600
SHOWN_TOKENS = 160
TOKEN_BORDER = "\N{BOX DRAWINGS LIGHT VERTICAL}"


def inspect(
    arguments: RecipeArguments,
    tokens: Annotated[bool, typer.Option("--tokens", help="Show the tokens, and which of them carry loss.")] = False,
    limit: Annotated[int, typer.Option(min=0, help="How many documents or passages to show; 0 means all.")] = 10,
    as_json: JsonOption = False,
) -> None:
    """Show documents as the model will see them."""
    from lmkiln.cli.data import offering_to_repeat
    from lmkiln.recipe.loading import load_recipe, split_arguments

    spec = load_recipe(*split_arguments(arguments))
    from lmkiln.pipeline.inspection import inspect_documents

    with offering_to_repeat(spec):
        views, encoder = inspect_documents(spec, tokens, limit)
    for number, view in enumerate(views, 1):
        if as_json:
            print_json(view)
        else:
            print_styled("\n".join(_lines(number, view, encoder)) + "\n")


def _lines(number: int, view: dict[str, Any], encoder: "Encoder | None") -> Iterator[str]:
    title = (
        f"{number}. {view['part'] + ', ' if 'part' in view else ''}{view['split']}"
        + {True: ", desirable", False: ", undesirable", None: ""}[view.get("desirable")]
    )
    if not encoder:
        yield typer.style(f"{title}, {len(view['text']):,} characters", bold=True)
        yield printable_lines(_shortened(view["text"]))
        return
    mask = view["loss_mask"]
    yield typer.style(f"{title}, {len(mask):,} tokens, {sum(mask):,} with loss", bold=True)
    for has_loss, run in groupby(zip(view["ids"], mask, strict=True), key=lambda token: token[1]):
        label, colour = ("loss   ", "green") if has_loss else ("no loss", None)
        yield f"{label}  {typer.style(_token_texts([token for token, _ in run], encoder), fg=colour)}"


def _shortened(text: str) -> str:
    return text if len(text) <= SHOWN_CHARS else f"{text[: SHOWN_CHARS // 2]} [...] {text[-SHOWN_CHARS // 2 :]}"


def _token_texts(ids: list[int], encoder: "Encoder") -> str:
    ends = [ids] if len(ids) <= SHOWN_TOKENS else [ids[: SHOWN_TOKENS // 2], ids[-SHOWN_TOKENS // 2 :]]
    return " [...] ".join(printable(TOKEN_BORDER.join(map(encoder.token_text, end))) for end in ends)
