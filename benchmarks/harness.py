"""What the benchmarks share: their data, alternating runs, and tables."""

import argparse
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    parser.add_argument("--data", type=Path, default=default, help="the folder of real inputs")
    parser.add_argument("--rounds", type=int, default=2, help="how often each contender runs")
    return parser


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def alternate(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each contender's median figure. Taking turns spreads the machine's drift over all of them."""
    turns = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in contenders}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if body := list(rows):
        print(*(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *body)), "", sep="\n")


def print_setting(*packages: str) -> None:
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"{os.cpu_count()} cores of {_processor()}, Python {platform.python_version()}, {versions}.\n")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    # A virtual machine gives several generations one name.
    pattern = r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.+)"
    found = re.search(pattern, info.read_text()) if info.exists() else None
    return found.expand(r"\3 (family \1, model \2)") if found else platform.machine()
