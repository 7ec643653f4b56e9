"""Whether the running worker would use other credentials than this shell."""

import os
from collections.abc import Mapping

from lmkiln.env_file import worker_values

PREFIXES = ("HF_", "AWS_", "MLFLOW_TRACKING_", "MLFLOW_S3_")
NAMES = ("LMKILN_STORE", "PREFECT_API_KEY", "PREFECT_API_AUTH_STRING")


def differing_credentials(started_with: Mapping[str, str]) -> str | None:
    """A line that names the variables and the way out, and no value."""
    from_file = worker_values()
    theirs, ours = {**started_with, **from_file}, os.environ
    names = [name for name in sorted({*theirs, *ours}) if name.startswith(PREFIXES) or name in NAMES]
    if not (differing := [name for name in names if theirs.get(name) != ours.get(name)]):
        return None
    if from_file.keys() >= set(differing):
        way_out = "Its runs take them from .env, and this shell has its own."
    else:
        way_out = "Put the right values in .env, which each run reads, or run `lmkiln down` and `lmkiln up`."
    return f"The worker and this shell differ in {', '.join(differing)}. {way_out}"
