"""Runs the benchmarks that docs/performance.md shows, and writes what each prints under its command.

A block that names a need, such as a GPU, keeps its figures on a machine that cannot meet it.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(
    r"(?P<head><!-- bench(?: needs (?P<need>\w+))? -->\n```sh\n(?P<command>[^`]+)\n```\n).*?(?=<!-- end -->)", re.DOTALL
)


def is_met(need):
    """A need is a GPU, or an environment variable."""
    return bool(shutil.which("nvidia-smi") if need == "GPU" else not need or os.environ.get(need))


def output_of(command, need):
    settings = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    settings |= {} if need == "GPU" else {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, shell=True, cwd=ROOT, env=os.environ | settings, stdout=subprocess.PIPE, text=True)
    return None if done.returncode else done.stdout.strip()


def write_block(page, head, output):
    """The page is read anew, so that what was edited during a long benchmark stays."""
    text = page.read_text("utf-8")
    page.write_text(BLOCK.sub(lambda old: f"{head}\n{output}\n" if old["head"] == head else old[0], text), "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a pattern that the commands to run must hold")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md")
    options, failures = parser.parse_args(), []
    for block in BLOCK.finditer(options.page.read_text("utf-8")):
        command, need = block["command"], block["need"]
        if not re.search(options.only, command):
            continue
        print(command if is_met(need) else f"Kept as it is, for want of {need}: {command}", flush=True)
        if not is_met(need):
            continue
        if (output := output_of(command, need)) is None:
            failures.append(command)
        else:
            write_block(options.page, block["head"], output)
    sys.exit("These failed, and keep their figures:\n" + "\n".join(failures) if failures else 0)


if __name__ == "__main__":
    main()
