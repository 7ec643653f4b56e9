"""A sweep's summary in words."""

from typing import Any

from lmkiln.columns import columns
from lmkiln.evaluation.summary_text import summary_text
from lmkiln.printable import printable
from lmkiln.recipe.grid import spelled
from lmkiln.wording import spoken_duration


def ranking_text(sweep: dict[str, Any]) -> str:
    trials = sweep["trials"]
    header = ["rank", *trials[0]["values"], "bits per byte", "held-out loss", "time"]
    failures = [printable(f"{trial['label']} failed: {trial['error']}") for trial in trials if trial["error"]]
    ranking = [columns([header, *map(_cells, trials)]), *failures, f"Sweep:  {sweep['mlflow_url']}"]
    return "\n".join([*ranking, "", printable(f"The best is {trials[0]['label']}."), summary_text(sweep["best"])])


def _cells(trial: dict[str, Any]) -> list[str]:
    values = map(spelled, trial["values"].values())
    if trial["error"]:
        return ["", *values, "failed", "", ""]
    scores = (f"{trial[name]:.4f}" for name in ("holdout_bits_per_byte", "holdout_loss"))
    return [str(trial["rank"]), *values, *scores, spoken_duration(trial["train_seconds"])]
