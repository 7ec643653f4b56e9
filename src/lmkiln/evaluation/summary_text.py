"""A run's summary in words."""

import shlex
from typing import Any

from lmkiln.evaluation.stage import condition_line, sample_line
from lmkiln.printable import printable

SAMPLES_SHOWN = 6
SAMPLE_CHARACTERS = 240


def summary_text(summary: dict[str, Any]) -> str:
    data = summary["data"]
    if "metrics" not in summary:
        sizes = "{documents:,} documents: {train_tokens:,} tokens to train on, {holdout_tokens:,} held out".format(
            **data
        )
        return f"{sizes}\nTokenizer: {summary['tokenizer_dir']}"
    metrics, samples = summary["metrics"], summary["samples"]
    spread = (
        sorted({number * (len(samples) - 1) // (SAMPLES_SHOWN - 1) for number in range(SAMPLES_SHOWN)})
        if samples
        else []
    )
    conditions = [
        word
        for name, level in (samples[-1]["conditions"] if samples else {}).items()
        for word in ("--condition", f"{name}={level}")
    ]
    lines = [
        "Samples:",
        *(f"  {printable(sample_line(samples[number])[:SAMPLE_CHARACTERS])}" for number in spread),
        f"Held-out loss {metrics['holdout_loss']:.4f}, {metrics['holdout_bits_per_byte']:.4f} bits per byte",
        *(condition_line(name, scores) for name, scores in summary["conditions"].items()),
        f"Model:  {summary['model_dir']}",
        f"MLflow: {summary['mlflow_url']}",
        f"Try it: lmkiln generate {summary['name']}@{summary['model_version']} {shlex.join(conditions)}".rstrip(),
    ]
    return "\n".join(lines)
