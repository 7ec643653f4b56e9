"""up, status and down."""

from typing import Annotated

import typer

from lmkiln.cli.output import JsonOption, print_json
from lmkiln.cli.schedule import schedule_text

PrefectPort = Annotated[
    int | None, typer.Option(min=1, max=65535, help="Moves Prefect, and writes that to prefect.toml.")
]
MlflowPort = Annotated[int | None, typer.Option(min=1, max=65535, help="Moves MLflow, for later starts too.")]


def up(prefect_port: PrefectPort = None, mlflow_port: MlflowPort = None, as_json: JsonOption = False) -> None:
    """Start the Prefect server, a worker and the MLflow UI in the background, and apply prefect.yaml."""
    from lmkiln.services import control

    control.up(prefect_port, mlflow_port)
    status(as_json)


def status(as_json: JsonOption = False) -> None:
    """Show which services are running and where, and each schedule's next run and last result."""
    from lmkiln.home import project_folder
    from lmkiln.services import control
    from lmkiln.services.timetable import timetable

    services = control.status()
    services["prefect"]["schedules"] = schedules = timetable(project_folder())
    if as_json:
        print_json(services)
        return
    for name, service in services.items():
        where = service["log"] if service["state"] == "not answering" else service["url"]
        print(f"{name:<8} {service['state']:<8} {where}".rstrip())
    for entry in schedules:
        print(schedule_text(entry))


def down(as_json: JsonOption = False) -> None:
    """Stop the services. A run in progress saves a checkpoint first."""
    from lmkiln.services import control

    stopped = control.down()
    if as_json:
        print_json({"stopped": stopped})
    else:
        print(f"Stopped {', '.join(stopped)}." if stopped else "Nothing was running.")
