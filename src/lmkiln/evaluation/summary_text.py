"""Scores, samples, a run's summary and a sweep's ranking in words."""

import json
import shlex
from typing import Any

from lmkiln.recipe.grid import spelled
from lmkiln.runtime.formatting import columns, counted, printable, shortened, spoken_duration

PROMPT_CHARACTERS_SHOWN = 100
TURNS_SHOWN = 3
FIELD_CHARACTERS = 60

SAMPLES_SHOWN = 6
SAMPLE_CHARACTERS = 240
RANKED_SCORES = {
    "preference_accuracy": ("preference accuracy", ".1%"),
    "preference_margin": ("margin", ".2f"),
    "holdout_bits_per_byte": ("bits per byte", ".4f"),
    "holdout_loss": ("held-out loss", ".4f"),
}
Summary = dict[str, Any]


def bits_line(scores: dict[str, Any]) -> str:
    share = scores["lost_bytes"] / scores["scored_bytes"]
    lost = f" (the tokenizer loses {share:.2%} of the bytes, which count 8 bits each)" if share else ""
    return f"{scores['holdout_bits_per_byte']:.4f} bits per byte{lost}"


def score_line(metrics: dict[str, Any]) -> str:
    base = f", where its base has {metrics['base_bits_per_byte']:.4f}" if metrics.get("base_bits_per_byte") else ""
    scores = f"loss {metrics['holdout_loss']:.4f}, {metrics['holdout_bits_per_byte']:.4f} bits per byte{base}"
    if (accuracy := metrics.get("preference_accuracy")) is None:
        return f"Held-out {scores}"
    margin = metrics["preference_margin"]
    return f"Held-out preference accuracy {accuracy:.1%}, margin {margin:.2f} nats. On the good answers: {scores}"


def breakdown_lines(metrics: dict[str, Any]) -> list[str]:
    """A line for each part of a mix, and for each task."""
    lines = []
    for name, part in metrics.get("sources", {}).items():
        base = f", its base {part['base_bits_per_byte']:.4f}" if part.get("base_bits_per_byte") else ""
        tokens = f"; {part['trained_tokens']:,.0f} tokens trained on" if "trained_tokens" in part else ""
        lines.append(f"Part {name}: {part['holdout_bits_per_byte']:.4f} bits per byte{base}{tokens}")
    for name, score in metrics.get("tasks", {}).items():
        rivals = {"its base": metrics.get("base_tasks", {}), "the champion": metrics.get("champion_tasks", {})}
        lines.append(
            ", ".join(
                [f"Task {name}: {score:.4g}", *(f"{who} {of[name]:.4g}" for who, of in rivals.items() if name in of)]
            )
        )
    return lines


def sample_lines(sample: dict[str, Any], most: int) -> list[str]:
    """For a screen: a chat's last turns, or any other sample as one. Each may still hold line ends."""
    if "messages" not in sample:
        return [shortened(sample_line(sample), most)]
    *earlier, answer = map(_turn_line, sample["messages"][-TURNS_SHOWN:])
    return [*(shortened(turn, PROMPT_CHARACTERS_SHOWN) for turn in earlier), shortened(answer, most)]


def _turn_line(message: dict[str, Any]) -> str:
    thought = [f"(thinking: {message['reasoning_content']})"] if "reasoning_content" in message else []
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    return " ".join(filter(None, [f"{message['role'].title()}:", *thought, message["content"].strip(), *calls]))


def sample_line(sample: dict[str, Any]) -> str:
    if "messages" in sample:
        return "".join(f"{_turn_line(message)}\n" for message in sample["messages"])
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


def summary_text(summary: Summary) -> str:
    if "outcome" not in summary:
        sizes = "{train_tokens:,} tokens to train on, {holdout_tokens:,} held out".format(**summary["data"])
        return f"{counted(summary['data']['documents'], 'document')}: {sizes}\nTokenizer: {summary['tokenizer_dir']}"
    links = [
        f"MLflow: {summary['mlflow_url']}",
        *([f"Hub:    {sent['url']}"] if (sent := summary["published"]) else []),
    ]
    if "metrics" not in summary:
        return "\n".join([verdict_line(summary), *links])
    metrics, shown = summary["metrics"], evenly_spread(summary["samples"], SAMPLES_SHOWN)
    lines = [
        "Samples:",
        *(line for sample in shown for line in _on_screen(sample)),
        score_line(metrics),
        *breakdown_lines(metrics),
        *(condition_line(name, scores) for name, scores in summary["conditions"].items()),
        verdict_line(summary),
        f"Model:  {summary['model_dir']}",
        *([f"GGUF:   {summary['gguf_file']}"] if summary.get("gguf_file") else []),
        *links,
        f"Try it: {_generate_command(summary)}",
    ]
    return "\n".join(lines)


def verdict_line(summary: Summary) -> str:
    outcome, champion = summary["outcome"], summary["champion_version"]
    standing = f" The champion is version {champion}." if champion else ""
    if outcome == "unchanged":
        return f"Unchanged: this data and this recipe were judged as version {summary['model_version']}.{standing}"
    if outcome == "held" and "metrics" not in summary:
        return printable(f"Held: {summary['verdict']}{standing} If that is meant, run `lmkiln train` once.")
    is_as_judged = summary["promoted"] == (outcome == "promoted")
    verdict = printable(summary["verdict"])
    return f"Version {summary['model_version']} was {outcome}. {verdict}{'' if is_as_judged else standing}"


def _on_screen(sample: dict[str, Any]) -> list[str]:
    return [
        *(f"  {printable(line)}" for line in sample_lines(sample, SAMPLE_CHARACTERS)),
        *[""] * ("messages" in sample),
    ]


def _generate_command(summary: Summary) -> str:
    model, sample = f"{summary['name']}@{summary['model_version']}", (summary["samples"] or [{"conditions": {}}])[-1]
    if "messages" in sample:
        return shlex.join(["lmkiln", "chat", model])
    fields = {name: " ".join(value.split())[:FIELD_CHARACTERS] for name, value in sample.get("fields", {}).items()}
    values = (printable(f"{name}={value}") for name, value in (fields | sample["conditions"]).items())
    return shlex.join(["lmkiln", "generate", model, *(word for value in values for word in ("--condition", value))])


def ranking_text(sweep: dict[str, Any]) -> str:
    trials = sweep["trials"]
    shown = shown_scores(trials[0])
    header = ["rank", *trials[0]["values"], *(title for title, _ in shown.values()), "time"]
    failures = [printable(f"{trial['label']} failed: {trial['error']}") for trial in trials if trial["error"]]
    ranking = [
        columns([header, *(_cells(trial, shown) for trial in trials)]),
        *failures,
        f"Sweep:  {sweep['mlflow_url']}",
    ]
    return "\n".join([*ranking, "", printable(f"The best is {trials[0]['label']}."), summary_text(sweep["best"])])


def shown_scores(best: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """A ranking's columns, each with its title and format. It is ordered by the first."""
    return {name: column for name, column in RANKED_SCORES.items() if name in best}


def score_cells(trial: dict[str, Any], shown: dict[str, tuple[str, str]]) -> list[str]:
    cells = [format(trial[name], spec) if name in trial else "" for name, (_, spec) in shown.items()]
    return [cells[0] + " (collapsed)" * trial.get("collapsed", False), *cells[1:]]


def _cells(trial: dict[str, Any], shown: dict[str, tuple[str, str]]) -> list[str]:
    values = map(spelled, trial["values"].values())
    if trial["error"]:
        return ["", *values, "failed", *[""] * len(shown)]
    return [str(trial["rank"]), *values, *score_cells(trial, shown), spoken_duration(trial["train_seconds"])]
