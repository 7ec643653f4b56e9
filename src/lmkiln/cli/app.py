"""The `lmkiln` command."""

import gc
import sys
import traceback
from collections.abc import Callable
from typing import Any

import typer

from lmkiln.cli import cache, export, inspect, models, project, runs, services, tokenizer
from lmkiln.runtime.environment import collecting_seldom
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import PrintableStream, printable_lines
from lmkiln.runtime.redaction import redacted

app = typer.Typer(
    help="Turns text into a trained, evaluated and published language model.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: list[Callable[..., None]] = [
    *(runs.train, runs.prepare, runs.plan, inspect.inspect, runs.sweep, runs.retrain, services.schedule),
    *(runs.runs, services.checkpoint, models.generate, models.chat),
    *(models.evaluate, models.promote, models.publish),
    *(project.init, services.up, services.status, services.down, project.doctor, runs.demo),
]
for command in COMMANDS:
    app.command()(command)
app.add_typer(tokenizer.app, name="tokenizer")
app.add_typer(project.app, name="recipe")
app.add_typer(export.app, name="export")
app.add_typer(cache.app, name="cache")


@app.callback()
def _show_progress(context: typer.Context) -> None:
    from lmkiln.runtime.terminal import showing_on_terminal

    context.with_resource(showing_on_terminal())


def main() -> None:
    plain: Any = sys.stdout
    # The first keeps its buffer, since libraries write to sys.__stdout__ too.
    sys.stdout = PrintableStream(
        plain.buffer, "utf-8", line_buffering=plain.line_buffering, write_through=plain.write_through
    )
    try:
        with collecting_seldom():
            app()
    except KilnError as error:
        sys.exit(str(error))
    except Exception:
        # A library's error may quote a signed URL.
        sys.exit(printable_lines(redacted(traceback.format_exc())))
    finally:
        # The collector would walk all that was imported once more at exit.
        gc.freeze()
