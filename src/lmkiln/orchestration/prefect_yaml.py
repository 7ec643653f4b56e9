"""The retraining deployments of prefect.yaml. `up` applies that file, so a schedule's state belongs in it."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError
from filelock import FileLock
from ruamel.yaml import YAML
from ruamel.yaml.util import load_yaml_guess_indent

from lmkiln.orchestration.services import POOL
from lmkiln.recipe.yaml_text import parse_yaml
from lmkiln.runtime.addresses import services_folder
from lmkiln.runtime.atomic_files import replace_text
from lmkiln.runtime.errors import KilnError, did_you_mean
from lmkiln.runtime.redaction import redacted

FLOW = "retrain-lm"
ENTRYPOINT = "lmkiln.flows.retrain_lm.retrain_lm"
# A tick that comes while a run is under way is dropped, and so are all but one of those that were missed.
ONE_AT_A_TIME = {"limit": 1, "collision_strategy": "CANCEL_NEW"}
# What Prefect fills in, or else removes, when it applies the file.
PLACEHOLDER = re.compile(r"\{\{\s*[\w.\-\[\]$]+\s*\}\}")
Deployment = dict[str, Any]


def retraining_deployments(project: Path) -> list[Deployment]:
    return _retraining(_parsed(project / "prefect.yaml"))


def turn_on(project: Path, name: str, parameters: dict[str, Any], cron: str, timezone: str) -> None:
    """Whatever else the user has added to the deployment stays."""
    next_tick(cron, timezone)
    _refuse_what_the_file_cannot_hold(repr(parameters))
    schedule = {"cron": " ".join(cron.split()), "timezone": timezone, "active": True}
    with _editing(project / "prefect.yaml") as document:
        if not (entry := next((each for each in _retraining(document) if each["name"] == name), None)):
            entry = _as_prefect_reads({"name": name, "entrypoint": ENTRYPOINT, "work_pool": _work_pool(project)})
            document["deployments"] = document.get("deployments") or []
            document["deployments"].append(entry)
        for other_way_to_say_it in ("paused", "schedule"):
            entry.pop(other_way_to_say_it, None)
        ours = {"parameters": parameters, "concurrency_limit": ONE_AT_A_TIME, "schedules": [schedule]}
        entry.update(_as_prefect_reads(ours))


def turn_off(project: Path, name: str) -> None:
    with _editing(project / "prefect.yaml") as document:
        entries = {str(entry["name"]): entry for entry in _retraining(document)}
        if name not in entries:
            raise KilnError(f"{name} has no schedule in {project / 'prefect.yaml'}. {did_you_mean(name, entries)}")
        # Copies, since an anchor may share a schedule with other deployments.
        schedules = [{**each, "active": False} for each in entries[name].get("schedules") or []]
        entries[name].update(_as_prefect_reads({"schedules": parse_yaml(_dumped(schedules, YAML()), "schedules")}))


def next_tick(cron: str, timezone: str) -> datetime:
    try:
        now = datetime.now(ZoneInfo(timezone))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        zones = {zone.lower(): zone for zone in available_timezones()}
        near = [zone for lowered, zone in sorted(zones.items()) if lowered.endswith(timezone.lower())]
        raise KilnError(f"There is no time zone {timezone}. Name one such as {[*near, 'Europe/Paris'][0]}.") from None
    try:
        # With six, libraries disagree on which is the second.
        if len(cron.split()) != 5:
            raise CronSimError("It needs five fields")
        return next(CronSim(cron, now))
    except (CronSimError, StopIteration) as error:
        raise KilnError(
            f"{cron!r} is not a cron schedule. {str(error) or 'It never comes'}.\n"
            "Give the minute, hour, day, month and weekday, in quotes: --cron '0 3 * * *' is every night at three."
        ) from None


def _work_pool(project: Path) -> Any:
    """That of the first deployment that names one, since a team's is not the one of `lmkiln up`."""
    entries = _parsed(project / "prefect.yaml").get("deployments") or []
    pools = (each["work_pool"] for each in entries if isinstance(each, dict) and each.get("work_pool"))
    return next(pools, {"name": POOL})


def _retraining(document: Any) -> list[Deployment]:
    entries = document.get("deployments") or []
    return [each for each in entries if isinstance(each, dict) and each.get("entrypoint") == ENTRYPOINT]


def _refuse_what_the_file_cannot_hold(text: str) -> None:
    if found := PLACEHOLDER.search(text):
        raise KilnError(f"In prefect.yaml, Prefect would replace {found[0]}. Move that setting into the recipe's file.")
    if redacted(text) != text:
        raise KilnError("An override holds a secret, which prefect.yaml must not. Put it in .env, and write ${NAME}.")


def _parsed(path: Path) -> dict[str, Any]:
    document = parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(document, dict) or not isinstance(document.get("deployments") or [], list):
        raise KilnError(f"{path} should hold a list under `deployments`. `lmkiln init` writes one to compare with.")
    return document


@contextmanager
def _editing(path: Path) -> Iterator[Any]:
    """Comments, anchors, indentation, line ends and a byte-order mark stay as they are."""
    with FileLock(services_folder() / "schedules.lock"):
        _parsed(path)
        saved, yaml = path.read_bytes(), YAML()
        marks = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
        encoding = next((name for mark, name in marks.items() if saved.startswith(mark)), "utf-8")
        text = saved.decode(encoding)
        _, indent, dash = load_yaml_guess_indent(text.replace("\r\n", "\n"))
        yaml.preserve_quotes, yaml.width = True, 4096
        yaml.indent(mapping=2, sequence=indent if dash is not None else 4, offset=2 if dash is None else dash)
        document = yaml.load(text.replace("\r\n", "\n")) or {}
        yield document
        replace_text(path, _dumped(document, yaml), encoding, newline="\r\n" if "\r\n" in text else "\n")


def _as_prefect_reads(values: dict[str, Any]) -> Any:
    """It reads YAML 1.1, where a bare `no` is false and `1e-05` is text."""
    older, retention = YAML(typ="safe", pure=True), YAML()
    older.version, older.width, retention.preserve_quotes = (1, 1), 4096, True
    older.representer.sort_base_mapping_type_on_output = False
    document = retention.load(_dumped(values, older))
    document.fa.set_block_style()
    return document


def _dumped(value: Any, yaml: YAML) -> str:
    yaml.dump(value, text := io.StringIO())
    return text.getvalue()
