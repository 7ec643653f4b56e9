"""lmkiln schedule."""

from datetime import datetime
from typing import Annotated, Any

import typer

from lmkiln import api
from lmkiln.cli.output import JsonOption, RecipeArguments, print_json
from lmkiln.printable import printable

Cron = Annotated[str | None, typer.Option(metavar="EXPR", help="When, such as '0 3 * * *' for every night at three.")]
Timezone = Annotated[str | None, typer.Option(metavar="TZ", help="Such as Europe/Paris. By default this machine's.")]
Off = Annotated[bool, typer.Option("--off", help="Pause it. The model's name will do for the recipe.")]


def schedule(
    arguments: RecipeArguments,
    cron: Cron = None,
    timezone: Timezone = None,
    off: Off = False,
    as_json: JsonOption = False,
) -> None:
    """Retrain a recipe on a schedule. Writes its deployment into prefect.yaml, and applies that."""
    from lmkiln.recipe.loading import split_arguments

    entry = api.schedule(*split_arguments(arguments), cron=cron, timezone=timezone, off=off)
    if as_json:
        print_json(entry)
    else:
        print(schedule_text(entry))


def schedule_text(entry: dict[str, Any]) -> str:
    when = f"{entry['cron']} ({entry['timezone']})" if entry["cron"] else "as prefect.yaml says"
    coming = f"next at {_local(entry['next_run'])}" if entry["next_run"] else "while `lmkiln up` runs"
    lines = [f"retrain-lm/{entry['name']}: " + (f"{when}, {coming}" if entry["active"] else "paused")]
    if last := entry["last_run"]:
        lines.append(f"  {last['state']} at {_local(last['time'])}  {last['url']}")
        lines += [f"  {printable(last['message'])}"] if last["message"] else []
    return "\n".join(lines)


def _local(time: str) -> str:
    return datetime.fromisoformat(time).astimezone().strftime("%Y-%m-%d %H:%M %Z")
