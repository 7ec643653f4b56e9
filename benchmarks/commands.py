"""The seconds that each command, deployment and Python call takes, on a small input and on a large one.

The small one is Tiny Shakespeare. The large one is every Python file of the installed libraries. The model is tiny and
takes few steps in both, so that the times are those of the tool.
"""

import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from functools import partial
from pathlib import Path

import psutil
from harness import argument_parser, print_setting, print_table, seconds_of

from lmkiln.runtime.addresses import free_port

ONCE = {
    "`prepare`": "lmkiln prepare {name}.yaml",
    "`train`, 20 steps of the prepared data": "lmkiln train {name}.yaml",
    "`train`, with another seed and so a gate": "lmkiln train {name}.yaml train.seed=1",
    "`sweep` of two runs": "lmkiln sweep {name}.yaml train.lr=0.01,0.02",
    "`evaluate`": "lmkiln evaluate {name}@champion {name}.yaml",
    "`generate`": "lmkiln generate {name}@champion",
    "`publish --dry-run`": "lmkiln publish {name}@champion someone/{name} --dry-run --out published-{name}",
    "`export dataset`": "lmkiln export dataset {name}.yaml --out dataset-{name}",
    "`cache verify`": "lmkiln cache verify",
}
REPEATED = {
    "`--help`": "lmkiln --help",
    "A recipe error": "! lmkiln train {name}.yaml train.stpes=1",
    "`plan`": "lmkiln plan {name}.yaml",
    "`inspect --tokens`": "lmkiln inspect {name}.yaml --tokens",
    "`train`, cached": "lmkiln train {name}.yaml",
    "`lmkiln.train`, cached, in a new process": "python -c \"import lmkiln; lmkiln.train('{name}.yaml')\"",
    "`prefect deployment run --watch`, cached": "prefect deployment run train-lm/demo -p recipe={name}.yaml --watch",
    "`retrain`, Unchanged": "lmkiln retrain {name}.yaml",
    "`promote`": "lmkiln promote {name} 1",
    "`runs`": "lmkiln runs",
    "`status`": "lmkiln status",
    "`cache list`": "lmkiln cache list",
}


def seconds_in_shell(command):
    done = []
    seconds = seconds_of(lambda: done.append(subprocess.run(["bash", "-c", command], capture_output=True, text=True)))
    if done[0].returncode:
        sys.exit(f"{command}\n{done[0].stdout[-2000:]}{done[0].stderr[-2000:]}")
    return seconds


def copy_library_code(target):
    libraries = Path(sysconfig.get_path("purelib"))
    for path in libraries.rglob("*.py"):
        copy = (target / path.relative_to(libraries)).with_suffix(".txt")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    sizes = [path.stat().st_size for path in target.rglob("*.txt")]
    return f"{sum(sizes) / 1e6:,.0f} MB in {len(sizes):,} files"


def time_commands(name, source, rounds):
    recipe = {
        "name": name,
        "data": {"source": str(source), "on_error": "skip"},
        "model": {"depth": 2},
        "train": {"steps": 20},
    }
    Path(f"{name}.yaml").write_text(json.dumps(recipe | {"tokenizer": {"vocab_size": 4096}}))
    return {
        title: statistics.median(seconds_in_shell(command.format(name=name)) for _ in range(count))
        for commands, count in ((ONCE, 1), (REPEATED, rounds))
        for title, command in commands.items()
    }


def megabytes_of_services():
    here = (each for each in psutil.process_iter(["cwd", "memory_info"]) if each.info["cwd"] == str(Path.cwd()))
    return sum(each.info["memory_info"].rss for each in here if each.pid != os.getpid()) / 1e6


def main():
    options = argument_parser(__doc__).parse_args()
    print_setting("prefect", "mlflow", "torch")
    small = options.data.resolve() / "english" / "tinyshakespeare.txt"
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as project:
        making = seconds_in_shell(f"lmkiln init {shlex.quote(project)}")
        os.chdir(project)
        large = copy_library_code(Path("code"))
        up = partial(seconds_in_shell, f"lmkiln up --prefect-port {free_port()} --mlflow-port {free_port()}")
        try:
            first_up, memory = up(), megabytes_of_services()
            columns = [time_commands(*each, options.rounds) for each in (("small", small), ("large", "code"))]
            down, second_up = seconds_in_shell("lmkiln down"), up()
        finally:
            seconds_in_shell("lmkiln down")
    rows = ([title, *(f"{column[title]:.2f}" for column in columns)] for title in columns[0])
    print_table(["Seconds, with the services up", "1.1 MB in one file", large], rows)
    print(
        f"`init` takes {making:.1f} s. `up` takes {first_up:.1f} s the first time and {second_up:.1f} s later, and "
        f"the services then hold {memory:,.0f} MB. `down` takes {down:.1f} s."
    )


if __name__ == "__main__":
    main()
