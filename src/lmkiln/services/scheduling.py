"""Turns a recipe's retraining on or off: in prefect.yaml, and on the server if that is running."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tzlocal import get_localzone_name

from lmkiln.errors import KilnError
from lmkiln.recipe.loading import load_recipe
from lmkiln.recipe.paths import anchor_paths
from lmkiln.recipe.schema import check_retraining
from lmkiln.services import control, schedules
from lmkiln.services.prefect_http import has_server
from lmkiln.services.timetable import timetable
from lmkiln.services.worker import apply_deployments


def set_schedule(
    recipes: list[str], overrides: Mapping[str, Any], cron: str | None, timezone: str | None, off: bool
) -> dict[str, Any]:
    if off and (cron or timezone):
        raise KilnError("--off keeps the time that the schedule has. Give --cron and --timezone, or --off.")
    project = control.require_project()
    name = _stop(project, recipes, overrides) if off else _start(project, recipes, overrides, cron, timezone)
    if is_running := has_server():
        apply_deployments(project)
    return next(entry for entry in timetable(project) if entry["name"] == name) | {"applied": is_running}


def _start(
    project: Path, recipes: list[str], overrides: Mapping[str, Any], cron: str | None, timezone: str | None
) -> str:
    """Without `cron`, it is the one that the file has."""
    spec = load_recipe(recipes, overrides)
    check_retraining(spec)
    entries = {entry["name"]: entry for entry in schedules.retraining_deployments(project)}
    before: dict[str, Any] = next(iter(entries.get(spec.name, {}).get("schedules") or []), {})
    if not (cron := cron or before.get("cron")):
        raise KilnError("Say when: --cron '0 3 * * *' is every night at three. Or stop it with --off.")
    zone = timezone or before.get("timezone") or get_localzone_name() or "UTC"
    schedules.turn_on(project, spec.name, _parameters(project, recipes, overrides), cron, zone)
    return spec.name


def _stop(project: Path, recipes: list[str], overrides: Mapping[str, Any]) -> str:
    """The model's name does too, so that a recipe that is broken or gone can still be stopped."""
    names = [str(entry["name"]) for entry in schedules.retraining_deployments(project)]
    is_name = len(recipes) == 1 and recipes[0] in names and not overrides
    schedules.turn_off(project, name := recipes[0] if is_name else load_recipe(recipes, overrides).name)
    return name


def _parameters(project: Path, recipes: list[str], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The worker runs in the project's folder, which need not be the working one."""
    names = [_from_project(project, name) for name in recipes]
    plain = {key: str(value) if isinstance(value, Path) else value for key, value in overrides.items()}
    anchored = plain if Path.cwd() == project else anchor_paths(plain, Path.cwd())
    return {"recipe": names[0] if len(names) == 1 else names} | ({"overrides": anchored} if anchored else {})


def _from_project(project: Path, recipe: str) -> str:
    if not (path := Path(recipe).expanduser().absolute()).is_file():
        return recipe
    return str(path.relative_to(project) if path.is_relative_to(project) else path)
