"""The `lmkiln` command."""

import gc
import sys
import traceback
from collections.abc import Callable
from typing import Any

import typer

from lmkiln.cli import (
    cache,
    demo,
    doctor,
    evaluate,
    export,
    generate,
    history,
    init,
    inspect,
    promote,
    publish,
    recipe,
    runs,
    schedule,
    services,
    sweep,
    tokenizer,
)
from lmkiln.environment import collecting_seldom
from lmkiln.errors import KilnError
from lmkiln.printable import PrintableStream, printable_lines
from lmkiln.redaction import redacted

app = typer.Typer(
    help="Turns text into a trained, evaluated and published language model.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: list[Callable[..., None]] = [
    *(runs.train, runs.prepare, runs.plan, inspect.inspect, sweep.sweep, runs.retrain, schedule.schedule),
    *(history.runs, generate.generate, evaluate.evaluate, promote.promote, publish.publish),
    *(init.init, services.up, services.status, services.down, doctor.doctor, demo.demo),
]
for command in COMMANDS:
    app.command()(command)
app.add_typer(tokenizer.app, name="tokenizer")
app.add_typer(recipe.app, name="recipe")
app.add_typer(export.app, name="export")
app.add_typer(cache.app, name="cache")


@app.callback()
def _show_progress(context: typer.Context) -> None:
    from lmkiln.terminal import showing_on_terminal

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
