import json
import subprocess
import sys
from pathlib import Path

from tests.fuzz.campaign import TARGETS

CASES = 200


def campaign(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True
    )
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_every_parser_reads_a_spoilt_input_or_refuses_it_clearly():
    results = campaign("-m", "tests.fuzz.campaign", "0", str(CASES))
    assert {result["target"]: result["findings"] for result in results} == {target: {} for target in TARGETS}
    # Inputs that were all refused at the door would have tried nothing.
    assert all(min(result["read"], result["refused"]) > CASES / 25 for result in results), results


def test_the_campaign_notices_each_kind_of_failure(tmp_path):
    script = """
import json, os, pathlib, sys
from tests.fuzz import campaign
campaign.MOST_SECONDS, campaign.MOST_BYTES = 0.5, 100 << 20
def refuse(message): raise campaign.KilnError(message)
parsers = iter([lambda: 1 / 0, lambda: sum(range(10**12)), lambda: b"x" * (200 << 20), lambda: os._exit(3),
    lambda: refuse(""), lambda: sys.audit("os.system", "nothing"), lambda: refuse("No."), lambda: None])
for parser in parsers:
    ((_, verdict),) = campaign.verdicts(lambda rng, folder: parser, [0], pathlib.Path(sys.argv[1]))
    print(json.dumps(verdict.partition("\\n")[0].partition(" in ")[0]))
"""
    assert campaign("-c", script, str(tmp_path)) == [
        *("ZeroDivisionError", "too slow", "too much memory", "died with 3", "an unclear message", "Forbidden"),
        *("refused", "read"),
    ]
