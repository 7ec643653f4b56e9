import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HEAVY = {"prefect", "mlflow", "torch", "transformers", "datasets", "pyarrow", "numpy"}


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("--help", "Usage:"),
        *((f"{command} demo train.stpes=1", "steps") for command in ("train", "prepare", "plan", "retrain", "inspect")),
        ("sweep demo train.stpes=1,2", "steps"),
        ("evaluate demo@champion demo train.stpes=1", "steps"),
    ],
)
def test_help_and_a_mistake_in_a_recipe_import_nothing_heavy(arguments, says):
    command = [Path(sys.executable).with_name("lmkiln"), *arguments.split()]
    done = subprocess.run(command, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, capture_output=True, text=True)
    imported = set(re.findall(r"^import time:.*\| +(\w+)$", done.stderr, re.MULTILINE))
    assert says in re.sub(r"import time:.*", "", done.stdout + done.stderr)
    assert "typer" in imported
    assert not imported & HEAVY
