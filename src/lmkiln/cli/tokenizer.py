"""lmkiln tokenizer convert and compare."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lmkiln.cli.arguments import JsonOption, print_json
from lmkiln.runtime.errors import KilnError

app = typer.Typer(help="Convert and compare tokenizers.", no_args_is_help=True)

PatternOption = Annotated[
    str | None, typer.Option(help="How .tiktoken ranks split text: gpt2, cl100k, o200k or a regular expression.")
]


@app.command()
def convert(
    source: Annotated[str, typer.Argument(help="A tokenizer's file, folder or Hub repo.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where tokenizer.json and its config are written.")],
    # An option takes one value, so the files after the first in `--check a b` arrive as arguments.
    more_checks: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="FILE")] = None,
    revision: Annotated[str | None, typer.Option(help="The branch, tag or commit of a Hub repo.")] = None,
    pattern: PatternOption = None,
    check: Annotated[
        list[str] | None, typer.Option(metavar="FILE...", help="Files, folders or archives of text to check on too.")
    ] = None,
    open_pr: Annotated[str | None, typer.Option(metavar="REPO", help="Propose the file to this Hub repo.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another tokenizer in DIR.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Convert a tokenizer to a tokenizer.json that gives the ids of its original engine."""
    if more_checks and not check:
        raise KilnError(f"Convert one source at a time. If {more_checks[0]} is text to check, put --check before it.")
    from lmkiln.pipeline.tokenizer_conversion import convert_source
    from lmkiln.tokenizer.stages import describe_conversion

    checks = [*(check or []), *(more_checks or [])]
    result = convert_source(source, out, revision, pattern, checks, open_pr, overwrite)
    if as_json:
        print_json(result)
    else:
        print(*describe_conversion(result), sep="\n")


@app.command()
def compare(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="TOKENIZER... [data.KEY=VALUE...]",
            help="Files, folders or Hub repos, then any settings for reading the text, as in a recipe.",
        ),
    ],
    on: Annotated[str, typer.Option(metavar="SOURCE", help="The text: a file, folder, glob or URL.")],
    pattern: PatternOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show each tokenizer's vocabulary, bytes per token, unknown rate and round-trip losses on one text."""
    from lmkiln.data.readers.reading import source_texts
    from lmkiln.recipe.data import Origin, Reading
    from lmkiln.recipe.loading import load_settings, split_arguments
    from lmkiln.sources.resolving import resolve_source
    from lmkiln.tokenizer.comparing import compare_tokenizers

    sources, overrides = split_arguments(arguments)
    data = load_settings({"data.source": on, **overrides}).data
    texts = source_texts(resolve_source(data.part(Origin)), data.part(Reading), "Reading")
    result = compare_tokenizers(sources, pattern, texts)
    if as_json:
        print_json(result)
    else:
        _print_comparison(result)


def _print_comparison(result: dict[str, Any]) -> None:
    print(f"On {result['documents']:,} documents, {result['bytes'] / 10**6:.1f} MB:")
    width = max(len("Tokenizer"), *(len(row["tokenizer"]) for row in result["tokenizers"]))
    print(f"{'Tokenizer':<{width}}  Vocabulary  Bytes per token  Unknown  Round-trip losses")
    for row in result["tokenizers"]:
        figures = f"{row['vocab_size']:>10,}  {row['bytes_per_token']:>15.2f}  {row['unknown_rate']:>7.2%}"
        print(f"{row['tokenizer']:<{width}}  {figures}  {row['round_trip_losses']:>17,}")
