"""up, status, down, schedule and checkpoint."""

from datetime import datetime
from typing import Annotated, Any

import typer

from lmkiln import api
from lmkiln.cli.arguments import JsonOption, RecipeArguments, print_json
from lmkiln.runtime.formatting import printable

Cron = Annotated[str | None, typer.Option(metavar="EXPR", help="When, such as '0 3 * * *' for every night at three.")]
Timezone = Annotated[str | None, typer.Option(metavar="TZ", help="Such as Europe/Paris. By default this machine's.")]
Off = Annotated[bool, typer.Option("--off", help="Pause it. The model's name will do for the recipe.")]

ModelName = Annotated[str, typer.Argument(metavar="NAME", help="The `name` in its recipe.")]

PrefectPort = Annotated[
    int | None, typer.Option(min=1, max=65535, help="Moves Prefect, and writes that to prefect.toml.")
]
MlflowPort = Annotated[int | None, typer.Option(min=1, max=65535, help="Moves MLflow, for later starts too.")]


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


def checkpoint(name: ModelName, as_json: JsonOption = False) -> None:
    """Ask a model's running training to save a checkpoint and go on. Returns once it is saved."""
    saved = api.checkpoint(name)
    if as_json:
        print_json(saved)
        return
    for each in saved["checkpoints"]:
        print(f"{name} has saved a checkpoint at step {each['step']:,}, and goes on.")


def up(prefect_port: PrefectPort = None, mlflow_port: MlflowPort = None, as_json: JsonOption = False) -> None:
    """Start the Prefect server, a worker and the MLflow UI in the background, and apply prefect.yaml."""
    from lmkiln.orchestration import services

    services.up(prefect_port, mlflow_port)
    status(as_json)


def status(as_json: JsonOption = False) -> None:
    """Show which services are running and where, and each schedule's next run and last result."""
    from lmkiln.orchestration import services
    from lmkiln.orchestration.schedules import timetable
    from lmkiln.runtime.environment import project_folder

    states = services.status()
    states["prefect"]["schedules"] = schedules = timetable(project_folder())
    if as_json:
        print_json(states)
        return
    for name, service in states.items():
        where = service["log"] if service["state"] == "not answering" else service["page"]
        print(f"{name:<8} {service['state']:<8} {where}".rstrip())
    for entry in schedules:
        print(schedule_text(entry))


def down(as_json: JsonOption = False) -> None:
    """Stop the services. A run in progress saves a checkpoint first."""
    from lmkiln.orchestration import services

    stopped = services.down()
    if as_json:
        print_json({"stopped": stopped})
    else:
        print(f"Stopped {', '.join(stopped)}." if stopped else "Nothing was running.")
