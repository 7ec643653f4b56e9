"""lmkiln export model, dataset and tfrecords."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from lmkiln import api
from lmkiln.cli.arguments import JsonOption, RecipeArguments, print_json

app = typer.Typer(help="Write a model, or tokenized data, for another program.", no_args_is_help=True)


def _flag(name: str, help: str) -> typer.models.OptionInfo:
    return typer.Option(name, help=help)


@app.command()
def model(
    model: Annotated[str, typer.Argument(help="A folder, a Hub id, or NAME@champion.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the files are written.")],
    format: Annotated[str, typer.Option(help="transformers, adapter, or gguf with a Modelfile.")] = "transformers",
    quantize: Annotated[str | None, typer.Option(help="For gguf: f32, f16 (default), bf16, q8_0 or q4_0.")] = None,
    overwrite: Annotated[bool, _flag("--overwrite", "Replace files of the same names.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Write a model for transformers, peft, llama.cpp or Ollama."""
    from rich.filesize import decimal

    result = api.export_model(model, out, format, quantize, overwrite=overwrite)
    if as_json:
        print_json(result)
    else:
        files = (f"  {name}, {decimal(size)}" for name, size in result["files"].items())
        print(f"Written to {result['out']}:", *files, sep="\n")


@app.command()
def dataset(
    arguments: RecipeArguments,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the data set and its tokenizer are written.")],
    pad_to: Annotated[int | None, typer.Option(min=2, metavar="N", help="Make every row this many tokens.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a recipe's tokens as a DatasetDict, for datasets.load_from_disk."""
    from lmkiln.cli.data import offering_to_repeat
    from lmkiln.recipe.loading import load_recipe, split_arguments

    recipe = split_arguments(arguments)
    with offering_to_repeat(load_recipe(*recipe)):
        result = api.export_dataset(*recipe, out=out, pad_to=pad_to)
    from lmkiln.exports.dataset import describe_dataset

    if as_json:
        print_json(result)
    else:
        print(*describe_dataset(result), sep="\n")


@app.command()
def tfrecords(
    input_dir: Annotated[str, typer.Argument(help="A folder of text, or any other source.")],
    name: Annotated[str, typer.Argument(help="The file is named NAME_ROWS.tfrecords.")],
    reading: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE...]", help="How files are read, such as data.text=body.")
    ] = None,
    output_dir: Annotated[Path, typer.Option(metavar="DIR", help="Where the file is written.")] = Path(),
    ftfy: Annotated[bool, _flag("--normalize-with-ftfy", "Repair the text with ftfy, and apply NFKC.")] = False,
    wikitext: Annotated[bool, _flag("--normalize-with-wikitext-detokenize", "Undo WikiText's spacing.")] = False,
    min_unique_tokens: Annotated[int, typer.Option(min=0, help="Drop rows with fewer distinct tokens.")] = 0,
    n_repack_epochs: Annotated[int, typer.Option(min=1, help="Repeat the data, cut into other rows each time.")] = 1,
    seed: Annotated[int, typer.Option(help="For shuffling the files, the documents and the rows.")] = 10,
    preserve_order: Annotated[bool, _flag("--preserve-data-order", "Sort the files, and shuffle nothing.")] = False,
    eot_as_text: Annotated[bool, _flag("--treat-eot-as-text", "Do not split documents at <|endoftext|>.")] = False,
    verbose: Annotated[bool, _flag("--verbose", "Print the rows that --min-unique-tokens drops.")] = False,
    tokenizer: Annotated[str, typer.Option(help="A tokenizer's file, folder or Hub repo.")] = "openai-community/gpt2",
    as_json: JsonOption = False,
) -> None:
    """Write GPT-J training records: rows of 2,049 tokens."""
    from lmkiln.cli.data import data_from

    data = data_from(input_dir, ["ftfy"] * ftfy + ["wikitext"] * wikitext, reading or [])

    from lmkiln.exports.tfrecords import Packing, describe_records, export_tfrecords

    result = export_tfrecords(
        data,
        tokenizer,
        output_dir / name,
        Packing(seed, preserve_order, n_repack_epochs, min_unique_tokens),
        split_at_end_token=not eot_as_text,
        show_dropped=_show_dropped if verbose else None,
    )
    if as_json:
        print_json(result)
    else:
        print(*describe_records(result), sep="\n")


def _show_dropped(text: str) -> None:
    print(f"Dropped a row: {text!r}", file=sys.stderr)
