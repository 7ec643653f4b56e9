import json
import logging
import subprocess
import sys

import pytest

from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.progress import progress
from lmkiln.runtime.terminal import showing_on_terminal

HOSTILE = "a\x1b]0;owned\x07\x9b2J\rb"
SHOWN = r"a\x1b]0;owned\x07\x9b2J\rb"


def command(body):
    """Through the real entry point, as a command that takes no care of what it prints."""
    script = f"""
import sys
from lmkiln.cli import app
from lmkiln.cli import arguments
text = {HOSTILE!r}
@app.app.command()
def careless():
    {body}
app.main()
"""
    done = subprocess.run([sys.executable, "-c", script, "careless"], capture_output=True)
    return (done.stdout + done.stderr).decode()


@pytest.mark.parametrize("body", ["print(text)", "raise ValueError(text)", "raise app.KilnError(text)"])
def test_no_command_can_print_an_escape_code(body):
    assert command(body).strip().endswith(SHOWN)


def test_json_holds_none_and_reads_back():
    printed = command("arguments.print_json(text)").strip()
    assert printed.isprintable() and json.loads(printed) == HOSTILE


def test_logs_progress_and_errors_hold_none(capsys, monkeypatch):
    monkeypatch.setattr("lmkiln.runtime.terminal.throttled", lambda show, *_: show)
    with showing_on_terminal(), progress(HOSTILE, 2, "rows") as work:
        logging.getLogger("lmkiln.report").info("Level %s", HOSTILE)
        work.advance(1)
    printed = capsys.readouterr().err
    assert f"Level {SHOWN}" in printed and f"{SHOWN}: " in printed and "\x1b" not in printed
    assert str(KilnError(f"{HOSTILE}\nNext.")) == f"{SHOWN}\nNext."
