"""lmkiln publish."""

from pathlib import Path
from typing import Annotated

import typer

from lmkiln import api
from lmkiln.cli.output import JsonOption, print_json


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
