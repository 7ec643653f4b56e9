"""Closes the runs that a dead process left running."""

import json
from contextlib import suppress

from filelock import Timeout

from lmkiln.tracking.claims import CLAIM_FORMAT, Claim, claims_folder, lock_of


def close_abandoned_runs() -> None:
    """Only those of this home: of a process elsewhere, nobody here can know that it is gone."""
    for path in claims_folder().glob("*.json"):
        # Its process lives, or has just ended well, or the power failed while it wrote.
        with suppress(Timeout, FileNotFoundError, json.JSONDecodeError), lock_of(path).acquire(timeout=0):
            if (fields := json.loads(path.read_bytes()))["format"] == CLAIM_FORMAT:
                Claim(**fields).tell()
                path.unlink()
