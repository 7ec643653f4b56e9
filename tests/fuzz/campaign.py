"""Gives a parser spoilt inputs, each a function of its number, under caps on processor time and memory.

    python -m tests.fuzz.campaign FIRST COUNT [TARGET...]

Each input must be read, or refused with a short KilnError. A case that ends otherwise is printed; run it alone for its
traceback and its file. Cases run in a forked process, so that a crash or a hang is a finding like any other.
"""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from importlib import import_module
from pathlib import Path

import psutil

from lmkiln.runtime.errors import KilnError

TARGETS = dict.fromkeys(["recipes", "overrides", "templates", "helibrunna"], "settings") | dict.fromkeys(
    ["tokenizer_pickles", "torch_files", "archives", "tables"], "files"
)
MOST_SECONDS = 5
MOST_BYTES = 1 << 30
# Address space that is asked for and never touched harms nobody. This limit only protects the machine.
MOST_ASKED_FOR = 6 << 30
LONGEST_LINE = 1000
DEATHS = {-signal.SIGPROF: "too slow", -signal.SIGKILL: "too much memory"}
FORBIDDEN = ("socket.connect", "socket.getaddrinfo", "socket.sendto", "subprocess.Popen", "os.system", "os.exec")


class Forbidden(BaseException):
    """No `except Exception` of a parser hides it."""


def _forbid(event, arguments):
    is_our_helper = event == "subprocess.Popen" and arguments[1][-1] == "lmkiln.runtime.sandbox"
    if event in FORBIDDEN and not is_our_helper:
        raise Forbidden(event)


def judge(parse):
    try:
        # The kernel ends the process, even in the middle of compiled code.
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        with warnings.catch_warnings(action="error"):
            parse()
        return "read"
    except KilnError as error:
        lines = str(error).splitlines()
        is_clear = lines and all(
            len(line) < LONGEST_LINE and line.encode(errors="ignore").decode() == line for line in lines
        )
        return "refused" if is_clear else f"an unclear message\n{str(error)[:200]!a}"
    except BaseException as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return (
            f"{type(error).__name__} in {Path(place.filename).name}:{place.lineno}\n{traceback.format_exc()[-3000:]!s}"
        )
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _work(make, numbers, folder, pipe):
    os.environ["LMKILN_HOME"] = str(folder / "home")
    os.chdir(folder)
    sys.addaudithook(_forbid)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_ASKED_FOR, MOST_ASKED_FOR))
    for number in numbers:
        verdict = judge(make(random.Random(number), folder))
        if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 > MOST_BYTES:
            signal.raise_signal(signal.SIGKILL)
        pipe.send(verdict)


def _receive(pipe, worker):
    while not pipe.poll(0.05):
        if psutil.Process(worker.pid).memory_info().rss > MOST_BYTES:
            worker.kill()
    return pipe.recv()


def verdicts(make, numbers, folder):
    """A process that dies is replaced by one that goes on with the next case."""
    while numbers:
        ours, theirs = multiprocessing.Pipe()
        worker = multiprocessing.get_context("fork").Process(target=_work, args=(make, numbers, folder, theirs))
        worker.start()
        theirs.close()
        try:
            while numbers:
                yield numbers[0], _receive(ours, worker)
                numbers = numbers[1:]
        except EOFError:
            worker.join()
            yield numbers[0], DEATHS.get(worker.exitcode, f"died with {worker.exitcode}")
            numbers = numbers[1:]
        worker.join()


def main(first, count, *targets):
    for target in targets or TARGETS:
        make, tally = getattr(import_module(f"tests.fuzz.{TARGETS[target]}"), target), Counter()
        folder, findings = Path(tempfile.mkdtemp(prefix="lmkiln-fuzz-")), {}
        for number, verdict in verdicts(make, range(int(first), int(first) + int(count)), folder):
            tally[verdict if verdict in ("read", "refused") else "failed"] += 1
            if verdict not in ("read", "refused"):
                findings.setdefault(verdict.partition("\n")[0][:80], []).append(number)
        print(json.dumps({"target": target, **tally, "findings": findings}), flush=True)
        if int(count) == 1:
            print(f"{verdict!s}\nThe input is in {folder}.".encode(errors="replace").decode(), file=sys.stderr)
        else:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
