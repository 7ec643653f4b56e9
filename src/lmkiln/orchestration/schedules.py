"""Turns a recipe's retraining on or off, and reads each schedule's next run and last result from the server."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
from tzlocal import get_localzone_name

from lmkiln.orchestration import prefect_yaml
from lmkiln.orchestration.prefect_server import FOREGROUND, has_server, prefect_client
from lmkiln.orchestration.prefect_yaml import FLOW, next_tick, retraining_deployments
from lmkiln.orchestration.services import apply_deployments, require_project
from lmkiln.recipe.loading import anchor_paths, load_recipe
from lmkiln.recipe.schema import check_retraining
from lmkiln.runtime.addresses import flow_run_page
from lmkiln.runtime.errors import KilnError

Entry = dict[str, Any]
OUR_FLOW = {"flows": {"name": {"any_": [FLOW]}}}
# Prefect's most for one reply.
PAGE = 200
# Ticks that were dropped, since a run was under way, have no start.
TOOK_PLACE = {"operator": "or_", "start_time": {"is_null_": False}, "state": {"type": {"any_": ["CRASHED", "FAILED"]}}}


def timetable(project: Path | None) -> list[Entry]:
    """As the server has them. If it does not answer, as prefect.yaml has them, and with no next run."""
    if has_server():
        with suppress(httpx.HTTPError), prefect_client() as client:
            return [_entry(each) | _runs(client, each) for each in _deployments(client) if each["name"] != FOREGROUND]
    return list(map(_entry, retraining_deployments(project))) if project else []


def _entry(deployment: Entry) -> Entry:
    schedules = [each.get("schedule", {}) | each for each in deployment.get("schedules") or []]
    active = [each for each in schedules if each.get("active", True) and not deployment.get("paused")]
    shown: Entry = next(iter(active or schedules), {})
    return {
        "name": str(deployment["name"]),
        "active": bool(active),
        "cron": shown.get("cron"),
        "timezone": shown.get("timezone") or "UTC",
        "next_run": None,
        "last_run": None,
    }


def _runs(client: httpx.Client, deployment: Entry) -> Entry:
    wanted = {"deployments": {"id": {"any_": [deployment["id"]]}}, "flow_runs": TOOK_PLACE}
    last = _ask(client, "flow_runs", wanted | {"sort": "EXPECTED_START_TIME_DESC", "limit": 1})
    return {"next_run": _next_run(_entry(deployment)), "last_run": _result(last[0]) if last else None}


def _next_run(entry: Entry) -> str | None:
    # The file may have been given another kind of schedule by hand.
    with suppress(KilnError):
        return next_tick(entry["cron"], entry["timezone"]).isoformat() if entry["active"] and entry["cron"] else None
    return None


def _result(run: Entry) -> Entry:
    return {
        "state": run["state"]["name"],
        "message": run["state"]["message"] or "",
        "time": run["start_time"] or run["expected_start_time"],
        "url": flow_run_page(run["id"]),
    }


def _deployments(client: httpx.Client) -> list[Entry]:
    found: list[Entry] = []
    while True:
        found += (page := _ask(client, "deployments", OUR_FLOW | {"offset": len(found), "limit": PAGE}))
        if len(page) < PAGE:
            return found


def _ask(client: httpx.Client, kind: str, query: Entry) -> list[Entry]:
    return client.post(f"/{kind}/filter", json=query).raise_for_status().json()


def set_schedule(
    recipes: list[str], overrides: Mapping[str, Any], cron: str | None, timezone: str | None, off: bool
) -> dict[str, Any]:
    if off and (cron or timezone):
        raise KilnError("--off keeps the time that the schedule has. Give --cron and --timezone, or --off.")
    project = require_project()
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
    entries = {entry["name"]: entry for entry in prefect_yaml.retraining_deployments(project)}
    before: dict[str, Any] = next(iter(entries.get(spec.name, {}).get("schedules") or []), {})
    if not (cron := cron or before.get("cron")):
        raise KilnError("Say when: --cron '0 3 * * *' is every night at three. Or stop it with --off.")
    zone = timezone or before.get("timezone") or get_localzone_name() or "UTC"
    prefect_yaml.turn_on(project, spec.name, _parameters(project, recipes, overrides), cron, zone)
    return spec.name


def _stop(project: Path, recipes: list[str], overrides: Mapping[str, Any]) -> str:
    """The model's name does too, so that a recipe that is broken or gone can still be stopped."""
    names = [str(entry["name"]) for entry in prefect_yaml.retraining_deployments(project)]
    is_name = len(recipes) == 1 and recipes[0] in names and not overrides
    prefect_yaml.turn_off(project, name := recipes[0] if is_name else load_recipe(recipes, overrides).name)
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
