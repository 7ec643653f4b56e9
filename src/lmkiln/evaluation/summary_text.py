"""A run's summary in words."""

import shlex
from typing import Any

from lmkiln.evaluation.lines import condition_line, evenly_spread, sample_line, score_line
from lmkiln.printable import printable
from lmkiln.wording import counted

SAMPLES_SHOWN = 6
SAMPLE_CHARACTERS = 240
Summary = dict[str, Any]


def summary_text(summary: Summary) -> str:
    if "outcome" not in summary:
        sizes = "{train_tokens:,} tokens to train on, {holdout_tokens:,} held out".format(**summary["data"])
        return f"{counted(summary['data']['documents'], 'document')}: {sizes}\nTokenizer: {summary['tokenizer_dir']}"
    links = [
        f"MLflow: {summary['mlflow_url']}",
        *([f"Hub:    {sent['url']}"] if (sent := summary["published"]) else []),
    ]
    if summary["outcome"] in ("unchanged", "held"):
        return "\n".join([verdict_line(summary), *links])
    metrics, shown = summary["metrics"], evenly_spread(summary["samples"], SAMPLES_SHOWN)
    lines = [
        "Samples:",
        *(f"  {printable(sample_line(sample)[:SAMPLE_CHARACTERS])}" for sample in shown),
        score_line(metrics),
        *(condition_line(name, scores) for name, scores in summary["conditions"].items()),
        verdict_line(summary),
        f"Model:  {summary['model_dir']}",
        *links,
        f"Try it: {_generate_command(summary)}",
    ]
    return "\n".join(lines)


def verdict_line(summary: Summary) -> str:
    outcome, champion = summary["outcome"], summary["champion_version"]
    standing = f" The champion is version {champion}." if champion else ""
    if outcome == "unchanged":
        return f"Unchanged: this data and this recipe have had their verdict.{standing}"
    if outcome == "held":
        return printable(f"Held: {summary['verdict']}{standing} If that is meant, run `lmkiln train` once.")
    is_as_judged = summary["promoted"] == (outcome == "promoted")
    verdict = printable(summary["verdict"])
    return f"Version {summary['model_version']} was {outcome}. {verdict}{'' if is_as_judged else standing}"


def _generate_command(summary: Summary) -> str:
    levels = summary["samples"][-1]["conditions"] if summary["samples"] else {}
    conditions = [word for name, level in levels.items() for word in ("--condition", f"{name}={level}")]
    return shlex.join(["lmkiln", "generate", f"{summary['name']}@{summary['model_version']}", *conditions])
