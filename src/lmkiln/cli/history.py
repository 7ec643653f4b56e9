"""lmkiln runs."""

from datetime import datetime
from typing import Annotated, Any

import typer

from lmkiln import api
from lmkiln.cli.output import JsonOption, print_json
from lmkiln.columns import columns


def runs(
    name: Annotated[str | None, typer.Argument(help="Only the runs of this model.")] = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="How many. 0 means all.")] = 20,
    as_json: JsonOption = False,
) -> None:
    """List recent runs with their score, verdict and link."""
    found = api.runs(name, limit)
    if as_json:
        print_json(found)
    elif found:
        print(columns([["started", "run", "state", "bits per byte", "verdict", "link"], *map(_cells, found)]))
    else:
        print("There are no runs yet. `lmkiln train demo` makes one.")


def _cells(run: dict[str, Any]) -> list[str]:
    score = run["holdout_bits_per_byte"]
    return [
        f"{datetime.fromisoformat(run['started']).astimezone():%Y-%m-%d %H:%M}",
        run["run_name"],
        run["status"],
        "" if score is None else f"{score:.4f}",
        ", ".join(filter(None, [run["outcome"], run["champion"] and "champion"])),
        run["mlflow_url"],
    ]
