"""lmkiln generate."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from lmkiln import api
from lmkiln.cli.output import JsonOption, print_json
from lmkiln.errors import KilnError
from lmkiln.evaluation.lines import sample_line
from lmkiln.printable import printable_lines


def generate(
    model: Annotated[str, typer.Argument(help="A folder, a Hub id, or NAME@champion, NAME@latest or NAME@3.")],
    prompt: Annotated[str, typer.Option(help="How the text begins; for a chat model, the user's message.")] = "",
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="A file with a prompt on each line.")] = None,
    condition: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=LEVEL", help="Repeatable. One that is left out takes a random level."),
    ] = None,
    all_levels: Annotated[bool, typer.Option("--all-levels", help="Every combination of the levels left out.")] = False,
    count: Annotated[int, typer.Option(min=1, help="Samples for each prompt and combination.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Gives the same samples again.")] = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    no_repeat_ngram_size: int | None = None,
    max_new_tokens: int | None = None,
    as_json: JsonOption = False,
) -> None:
    """Write text with a model, from the prompt that it was trained on. Sampling defaults come with the model."""
    if prompt and prompts:
        raise KilnError("Give --prompt or --prompts, but not both.")
    screen = _Screen()
    samples = api.generate(
        model,
        _read_prompts(prompts) if prompts else prompt,
        dict(map(_split_condition, condition or [])),
        count,
        seed,
        all_levels=all_levels,
        watch=screen.show if sys.stdout.isatty() and not as_json else None,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        no_repeat_ngram_size=no_repeat_ngram_size,
        max_new_tokens=max_new_tokens,
    )
    for sample in samples:
        if as_json:
            print_json(sample)
        else:
            screen.finish(sample_line(sample) if all_levels and len(samples) > 1 else sample["text"])


class _Screen:
    """Prints a text that grows."""

    def __init__(self) -> None:
        self.shown = 0

    def show(self, text: str) -> None:
        # A character whose bytes have not all arrived is held back.
        self._print(text.rstrip("\N{REPLACEMENT CHARACTER}"))

    def finish(self, text: str) -> None:
        self._print(text + "\n")
        self.shown = 0

    def _print(self, text: str) -> None:
        print(printable_lines(text[self.shown :]), end="", flush=True)
        self.shown = max(self.shown, len(text))


def _read_prompts(path: Path) -> list[str]:
    from lmkiln.corpus.source_texts import source_texts
    from lmkiln.recipe.reading import Origin, Reading
    from lmkiln.sources.resolving import resolve_source

    source = resolve_source(Origin(source=str(path.absolute()), format="text"))
    lines = (
        line.strip()
        for texts in source_texts(source, Reading(document="line"), "Reading")
        for line in texts.to_pylist()
    )
    return [line for line in lines if line]


def _split_condition(text: str) -> tuple[str, str]:
    name, equals, level = text.partition("=")
    if not equals:
        raise KilnError(f"--condition {text} names no level. Write it as NAME=LEVEL.")
    return name, level
