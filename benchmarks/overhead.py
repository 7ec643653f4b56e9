"""What orchestration, tracking and data loading cost in a run of `lmkiln train` on the books, with the services up.

Two runs differ by more than these cost, so they are counted within one: the time outside the training process and the
evaluation, the processor time of everything else while training, and the time to lay out every step's batches.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from harness import argument_parser, print_setting, print_table, seconds_of

from lmkiln.data.batching import TrainingSet
from lmkiln.data.micro_batches import Layout
from lmkiln.data.tokens import TokenFiles, open_tokens
from lmkiln.orchestration.services import down, up
from lmkiln.runtime.addresses import free_port
from lmkiln.store.opening import open_store

LMKILN = str(Path(sys.executable).with_name("lmkiln"))


def processor_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def training_process(command):
    while not (found := [child for child in command.children() if "lmkiln.training" in child.cmdline()]):
        time.sleep(0.05)
    return found[0]


def watch_run(arguments, services):
    """The run's summary, its seconds, those of its training process, and the others' processor time meanwhile."""
    started = time.perf_counter()
    with psutil.Popen([LMKILN, "train", *arguments, "--json"], stdout=subprocess.PIPE) as command:
        others = [command, *(each for service in services for each in (service.process, *service.process.children()))]
        trainer, before, training_started = training_process(command), processor_seconds(others), time.perf_counter()
        trainer.wait()
        training, beside = time.perf_counter() - training_started, processor_seconds(others) - before
        summary = json.loads(command.communicate()[0])
    return summary, time.perf_counter() - started, training, beside


def loading_seconds(plan):
    (key,) = open_store().keys("tokenize")
    data = TrainingSet(open_tokens(TokenFiles.of(open_store().find("tokenize", key)), "train"), plan["context_length"])
    steps = (data.step(index, plan["batch_size"], 0) for index in range(plan["steps"]))
    return seconds_of(lambda: sum(len(Layout(False, 4096).micro_batches(examples)) for examples in steps))


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=4.5)
    options = parser.parse_args()
    print_setting("prefect", "mlflow", "torch")
    arguments = ["text", f"data.source={options.data.resolve() / 'books'}", f"train.minutes={options.minutes}"]
    with tempfile.TemporaryDirectory() as project:
        os.chdir(Path(shutil.copy(Path(__file__).parents[1] / "prefect.yaml", project)).parent)
        services = up(free_port(), free_port())
        try:
            subprocess.run([LMKILN, "prepare", *arguments], check=True, capture_output=True)
            summary, whole, training, beside = watch_run(arguments, services)
        finally:
            down()
        outside, loading = whole - training - summary["stages"]["evaluate"]["seconds"], loading_seconds(summary["plan"])
    print(f"{whole:.0f} s in all, {summary['metrics']['holdout_bits_per_byte']:.3f} bits per byte.\n")
    costs = {
        "Outside training and evaluation": outside,
        "Processor time of the flow and the services while training": beside,
        "Processor time for laying out batches": loading,
        "Together, if that time stops every core": outside + beside + loading,
        "Together, if it stops only its own": outside + (beside + loading) / os.cpu_count(),
    }
    print_table(
        ["Cost", "Seconds", "Share"], ([name, f"{cost:.1f}", f"{cost / whole:.1%}"] for name, cost in costs.items())
    )


if __name__ == "__main__":
    main()
