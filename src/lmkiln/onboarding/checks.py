"""lmkiln doctor: every check, none of which can keep another from reporting."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from lmkiln.errors import KilnError
from lmkiln.onboarding.finding import Finding
from lmkiln.onboarding.hub_checks import check_hub
from lmkiln.onboarding.service_checks import check_services
from lmkiln.recipe.loading import Overrides, RecipeNames, load_recipe
from lmkiln.recipe.publishing import Publishing
from lmkiln.redaction import redacted_values
from lmkiln.store.artifact import Counts
from lmkiln.store.opening import open_store

# Fine-tuning GPT-2 takes about this, with its checkpoints and registered copy.
LITTLE_ROOM = 5e9


def run_checks(recipe: RecipeNames, overrides: Overrides | None) -> list[dict[str, Any]]:
    spec = load_recipe(recipe, overrides) if recipe else None
    # The network is waited for while torch loads.
    with ThreadPoolExecutor() as pool:
        others = [
            pool.submit(_found, "services", check_services),
            pool.submit(_found, "store", _check_store),
            pool.submit(_found, "publish", check_hub, spec.publish if spec else Publishing()),
        ]
        findings = _found("device", _check_devices, spec.train.device if spec else "auto")
        findings += [finding for other in others for finding in other.result()]
    return redacted_values([asdict(finding) for finding in findings])


def _found(name: str, check: Callable[..., Iterator[Finding]], *arguments: Any) -> list[Finding]:
    findings: list[Finding] = []
    try:
        findings.extend(check(*arguments))
    except KilnError as error:
        findings.append(Finding.of(name, error))
    except OSError as error:
        fix = "Give yourself the right to write there, or name another folder in LMKILN_HOME or LMKILN_STORE."
        findings.append(Finding(name, "problem", str(error), fix))
    return findings


def _check_devices(asked: str) -> Iterator[Finding]:
    try:
        from lmkiln.onboarding.device_checks import check_devices
    except (ImportError, OSError) as error:
        raise KilnError(f"torch or transformers does not load: {error}\npip install --force-reinstall torch") from None
    yield from check_devices(asked)


def _check_store() -> Iterator[Finding]:
    """By storing an artifact, since that needs hard links of a disk and conditional writes of a bucket."""
    store, key = open_store(), uuid.uuid4().hex
    store.find_or_build("doctor", key, {}, _write_probe)
    store.remove("doctor", key)
    free = shutil.disk_usage(store.root).free
    detail = f"{store.location} takes artifacts; {decimal(free)} free on this machine"
    if free < LITTLE_ROOM:
        yield Finding("store", "note", detail, "Run `lmkiln cache prune`, or move LMKILN_HOME to a larger disk.")
    else:
        yield Finding("store", "ok", detail)


def _write_probe(out: Path) -> Counts:
    (out / "probe").write_text("lmkiln doctor")
    return {}
