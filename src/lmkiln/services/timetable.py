"""Each retraining schedule's next run and last result. It asks over HTTP, since importing Prefect takes a second."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from lmkiln.errors import KilnError
from lmkiln.services.addresses import flow_run_page
from lmkiln.services.prefect_http import has_server, prefect_client
from lmkiln.services.schedules import FLOW, next_tick, retraining_deployments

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
            return [_entry(each) | _runs(client, each) for each in _deployments(client)]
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
