"""The `prefect` command, in a process that ends with the one that started it."""

import runpy

from lmkiln.lifeline import exit_with_owner

if __name__ == "__main__":
    exit_with_owner()
    runpy.run_module("prefect", run_name="__main__")
