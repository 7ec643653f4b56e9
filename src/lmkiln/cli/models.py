"""The commands that take a model: generate, chat, evaluate, promote and publish."""

import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from lmkiln import api
from lmkiln.cli.arguments import JsonOption, RecipeArguments, print_json
from lmkiln.evaluation.summary_text import bits_line, breakdown_lines, sample_line
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import printable_lines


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


def chat(
    model: Annotated[str, typer.Argument(help="A folder, a Hub id, or NAME@champion, NAME@latest or NAME@3.")],
    system: Annotated[str | None, typer.Option(help="The system message. By default the model's own.")] = None,
    tools: Annotated[
        Path | None, typer.Option(metavar="FILE", exists=True, dir_okay=False, help="A JSON file with a list of tools.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Gives the same answers again.")] = None,
    temperature: float | None = None,
    max_new_tokens: int = 1024,
) -> None:
    """Talk with a chat model, a line for each turn. /result TEXT answers a tool call, and /reset starts anew."""
    from lmkiln.pipeline.generation import Conversation, chat_model

    writer = chat_model(model, {"temperature": temperature, "max_new_tokens": max_new_tokens})
    opening = [] if system is None else [{"role": "system", "content": system}]
    listed = tools and tools.read_text("utf-8-sig", errors="replace")
    conversation, screen = Conversation(writer, opening, listed, random.Random(seed)), _Screen()
    for line in _typed_lines():
        if line == "/reset":
            conversation.turns = ()
            continue
        turn = ("tool", line.removeprefix("/result ")) if line.startswith("/result ") else ("user", line)
        try:
            screen.finish(conversation.say(*turn, screen.show if sys.stdout.isatty() else None))
        except KilnError as error:
            if not sys.stdin.isatty():
                raise
            print(error, file=sys.stderr)
            continue
        if conversation.forgotten:
            print(f"(The context is full, so {conversation.forgotten} earlier turns are forgotten.)", file=sys.stderr)


def _typed_lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() its editing keys)
        print("Ctrl-D ends the chat. /reset starts anew, and /result TEXT answers a tool call.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if line := input("> " * is_typed).strip():
                yield line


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
    from lmkiln.data.readers.reading import source_texts
    from lmkiln.recipe.data import Origin, Reading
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


def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="NAME@champion, NAME@VERSION, a folder or a Hub id.")],
    arguments: RecipeArguments,
    as_json: JsonOption = False,
) -> None:
    """Score any model on a recipe's holdout, in bits per byte, and on its tasks."""
    from lmkiln.recipe.loading import split_arguments

    scores = api.evaluate(model, *split_arguments(arguments))
    if as_json:
        print_json(scores)
    else:
        print(f"Held-out loss {scores['holdout_loss']:.4f}, {bits_line(scores)}")
        print(f"Scored {scores['scored_bytes']:,} bytes in {scores['scored_tokens']:,} tokens.")
        for line in breakdown_lines(scores):
            print(line)


def promote(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The registered model.")],
    version: Annotated[str, typer.Argument(metavar="VERSION", help="A number, an alias or latest.")],
    as_json: JsonOption = False,
) -> None:
    """Make a version the champion, over the gate's verdict or to roll back. A published model is sent again."""
    result = api.promote(name, version)
    if as_json:
        print_json(result)
        return
    print(f"{name}@champion is now version {result['champion_version']}.")
    if rolled_back := result["rolled_back"]:
        print(f"Rolled back, and promoted again only by hand: version {', '.join(map(str, rolled_back))}.")
    if published := result["published"]:
        print(f"Hub: {published['url']}")


def publish(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="NAME@champion, NAME@VERSION, a folder or a Hub id.")],
    repo: Annotated[str, typer.Argument(metavar="REPO", help="The Hub repo, as OWNER/NAME.")],
    public: Annotated[bool, typer.Option("--public", help="Create a public repo, or send to one.")] = False,
    license: Annotated[str | None, typer.Option(help="Such as apache-2.0. By default the base model's.")] = None,
    language: Annotated[list[str] | None, typer.Option(help="A code such as en. May be repeated.")] = None,
    dataset: Annotated[list[str] | None, typer.Option(help="A Hub data set to credit. May be repeated.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="A tag for the model's page. May be repeated.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Write the folder, and send nothing.")] = False,
    out: Annotated[Path | None, typer.Option(help="Where a dry run writes.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Send a model and its card to the Hugging Face Hub, privately by default."""
    card = {"license": license, "languages": language, "datasets": dataset, "tags": tag}
    result = api.publish(model, repo, private=not public, dry_run=dry_run, out=out, **card)
    if as_json:
        print_json(result)
    elif dry_run:
        print(f"Nothing was sent. {repo} would hold the files of {result['folder']}")
    else:
        from lmkiln.publishing.release import Published

        print(f"{'Already at' if result['cached'] else 'Published to'} {Published(**result)}")
