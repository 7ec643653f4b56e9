"""Scores and samples in words."""

from typing import Any

PROMPT_CHARACTERS_SHOWN = 100


def bits_line(scores: dict[str, Any]) -> str:
    share = scores["lost_bytes"] / scores["scored_bytes"]
    lost = f" (the tokenizer loses {share:.2%} of the bytes, which count 8 bits each)" if share else ""
    return f"{scores['holdout_bits_per_byte']:.4f} bits per byte{lost}"


def score_line(metrics: dict[str, Any]) -> str:
    base = f", where its base has {metrics['base_bits_per_byte']:.4f}" if metrics.get("base_bits_per_byte") else ""
    return f"Held-out loss {metrics['holdout_loss']:.4f}, {metrics['holdout_bits_per_byte']:.4f} bits per byte{base}"


def sample_line(sample: dict[str, Any]) -> str:
    conditions = " ".join(f"{name}={level}" for name, level in sample["conditions"].items())
    return (
        f"{conditions}: {sample['text']}"
        if conditions
        else sample.get("after", "")[-PROMPT_CHARACTERS_SHOWN:] + sample["text"]
    )


def condition_line(name: str, scores: dict[str, Any]) -> str:
    verdict = "works" if scores["works"] else "shows no clear effect"
    losses = f"{scores['true_level_loss']:.4f} under the true level, {scores['other_levels_loss']:.4f} under the others"
    return f"Condition {name} {verdict}: held-out loss {losses}"


def evenly_spread(samples: list[dict[str, Any]], most: int) -> list[dict[str, Any]]:
    """The first, the last and some between."""
    numbers = {number * (len(samples) - 1) // (most - 1) for number in range(most)}
    return [sample for number, sample in enumerate(samples) if number in numbers]
