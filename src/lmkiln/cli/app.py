"""The `lmkiln` command."""

import gc
import sys

import typer

from lmkiln.cli import cache, demo, export, generate, inspect, promote, recipe, runs, services, tokenizer
from lmkiln.errors import KilnError

app = typer.Typer(
    help="Turns text into a trained, evaluated and registered language model.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (runs.train, runs.prepare, runs.plan, inspect.inspect, generate.generate, promote.promote):
    app.command()(command)
for service_command in (services.up, services.status, services.down, demo.demo):
    app.command()(service_command)
app.add_typer(tokenizer.app, name="tokenizer")
app.add_typer(recipe.app, name="recipe")
app.add_typer(export.app, name="export")
app.add_typer(cache.app, name="cache")


@app.callback()
def _show_progress(context: typer.Context) -> None:
    from lmkiln.terminal import showing_on_terminal

    context.with_resource(showing_on_terminal())


def main() -> None:
    # By default the collector walks our large imports again and again while they load.
    gc.set_threshold(200_000, 20, 20)
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        app()
    except KilnError as error:
        sys.exit(str(error))
    finally:
        # Likewise at exit.
        gc.freeze()
