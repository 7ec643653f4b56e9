import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def block(command, output, need=""):
    return f"Words.\n\n<!-- bench{need and ' needs '}{need} -->\n```sh\n{command}\n```\n\n{output}\n<!-- end -->\n"


def test_each_output_goes_under_its_command_and_what_cannot_run_keeps_its_figures(tmp_path):
    page = tmp_path / "page.md"
    kept = block("echo new", "old", need="AN_UNSET_VARIABLE") + block("echo half; false", "old")
    page.write_text(block(r"printf '%s' '| \1 |'", "old") + kept + block("echo second", "old"))
    done = subprocess.run([sys.executable, ROOT / "benchmarks/page.py", "--page", page], capture_output=True, text=True)
    assert page.read_text() == block(r"printf '%s' '| \1 |'", r"| \1 |") + kept + block("echo second", "second")
    assert done.returncode
    assert "echo half; false" in done.stderr


def test_the_page_runs_every_benchmark():
    shown = set(re.findall(r"python benchmarks/(\w+\.py)", (ROOT / "docs/performance.md").read_text()))
    assert shown == {path.name for path in ROOT.glob("benchmarks/*.py") if "    print_setting(" in path.read_text()}
