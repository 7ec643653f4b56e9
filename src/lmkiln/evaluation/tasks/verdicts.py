"""What the scores on the user's own tasks add to the gate's finding on the holdout."""

from collections.abc import Mapping
from dataclasses import replace

from lmkiln.evaluation.gate import Finding
from lmkiln.recipe.evaluation import HOLDOUT, Gate

Scores = Mapping[str, float]


def against_champion(on_holdout: Finding, ours: Scores, theirs: Scores, version: int, gate: Gate) -> Finding:
    rival = f"version {version}"
    if unmet := _unmet(ours, gate):
        return unmet
    for name, score in ours.items():
        if score < theirs[name] - gate.tolerance * abs(theirs[name]):
            allowed = f"gate.tolerance allows {gate.tolerance:.1%}"
            return Finding(False, f"Worse than {rival} {_on(name, ours, theirs)}, where {allowed}.")
    if gate.metric == HOLDOUT or on_holdout.loses:
        return on_holdout
    return replace(_by_metric(ours, theirs, rival, gate), baselines=on_holdout.baselines)


def against_start(on_holdout: Finding, ours: Scores, base: Scores, gate: Gate) -> Finding:
    """For a first version. One from scratch has no base to take the tasks."""
    if unmet := _unmet(ours, gate):
        return unmet
    return _by_metric(ours, base, "its base", gate) if gate.metric in base else on_holdout


def _unmet(ours: Scores, gate: Gate) -> Finding | None:
    for name, least in gate.require.items():
        if ours[name] < least:
            return Finding(False, f"It scores {ours[name]:.4g} on {name}, and gate.require asks {least:g}.")
    return None


def _by_metric(ours: Scores, theirs: Scores, rival: str, gate: Gate) -> Finding:
    wins = ours[gate.metric] > theirs[gate.metric]
    return Finding(wins, f"{'Better' if wins else 'No better'} than {rival} {_on(gate.metric, ours, theirs)}.")


def _on(name: str, ours: Scores, theirs: Scores) -> str:
    return f"on the task {name}: {ours[name]:.4g} against {theirs[name]:.4g}"
