"""lmkiln cache: the artifact store."""

import time
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from lmkiln.cli.arguments import JsonOption, print_json
from lmkiln.runtime.errors import KilnError, did_you_mean
from lmkiln.runtime.formatting import counted, spoken_duration
from lmkiln.runtime.progress import progress
from lmkiln.store.inventory import Holding, damage, holdings
from lmkiln.store.opening import open_store
from lmkiln.store.pruning import RESUMABLE, TRAINED, Pruning, plan_pruning, prune
from lmkiln.store.shared import SECONDS_IN_A_DAY

app = typer.Typer(help="List, verify and prune the artifact store.", no_args_is_help=True)
WAYS_TO_TAKE = {RESUMABLE: " (--abandon gives those runs up)", TRAINED: " (--stage train takes them)"}


@app.command("list")
def list_artifacts(json: JsonOption = False) -> None:
    """Show what each stage keeps. With --json, every artifact."""
    store = open_store()
    everything = holdings(store)
    if json:
        print_json({"store": store.location, "bytes": _size(everything), "artifacts": list(map(_fields, everything))})
        return
    _print_stages(everything)
    print(f"{_amount(everything)} in {store.location}")


@app.command()
def verify(json: JsonOption = False) -> None:
    """Read every file and compare it with its checksum. Exits with 1 if any is damaged."""
    store = open_store()
    everything, damaged = holdings(store), []
    with progress("Verifying", _size(everything), "bytes") as work:
        for holding in everything:
            if problems := damage(store, holding):
                damaged.append({**_fields(holding), "problems": problems})
            work.advance(holding.size)
    if json:
        print_json({"checked": len(everything), "bytes": _size(everything), "damaged": damaged})
    else:
        for entry in damaged:
            print(f"{entry['stage']}/{entry['key']}: {'; '.join(entry['problems'])}")
        verdict = f"{len(damaged):,} damaged. A run rebuilds those that it needs." if damaged else "none damaged."
        print(f"Checked {_amount(everything)}: {verdict}")
    if damaged:
        raise typer.Exit(1)


@app.command("prune")
def prune_artifacts(
    older_than: Annotated[
        float, typer.Option(min=0, metavar="DAYS", help="Only what no run has used for so long.")
    ] = 0,
    stage: Annotated[list[str] | None, typer.Option(help="Only this stage's artifacts. May be repeated.")] = None,
    abandon: Annotated[bool, typer.Option("--abandon", help="Also give up interrupted runs and downloads.")] = False,
    bucket: Annotated[
        bool, typer.Option("--bucket", help="With an s3:// store, not only this machine's copy.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete. Without this, only show.")] = False,
    json: JsonOption = False,
) -> None:
    """Show what can be freed and, with --yes, free it. Spares trained weights and what runs use or resume from."""
    store = open_store()
    if stage:
        _require_stages(stage, sorted({holding.stage for holding in holdings(store)}))
    pruning = plan_pruning(store, time.time() - older_than * SECONDS_IN_A_DAY, stage or (), abandon, not bucket)
    if yes:
        pruning = prune(store if bucket else store.local, pruning)
    if json:
        spared = [{**_fields(holding), "reason": reason} for holding, reason in pruning.spared]
        taken = list(map(_fields, pruning.taken))
        print_json({"deleted": yes, "bytes": _size(pruning.taken), "artifacts": taken, "spared": spared})
    else:
        _print_pruning(pruning, yes)


def _require_stages(wanted: list[str], present: list[str]) -> None:
    for name in wanted:
        if name not in present:
            raise KilnError(f"The store holds nothing of a stage {name}. {did_you_mean(name, present)}")


def _print_pruning(pruning: Pruning, deleted: bool) -> None:
    _print_stages(pruning.taken)
    for reason in sorted({reason for _, reason in pruning.spared}):
        hint = WAYS_TO_TAKE.get(reason, "")
        print(f"Spared as {reason}: {_amount([holding for holding, why in pruning.spared if why == reason])}{hint}.")
    if not pruning.taken:
        print("Nothing to free.")
    elif deleted:
        print(f"Freed {_amount(pruning.taken)}.")
    else:
        print(f"Would free {_amount(pruning.taken)}. Add --yes to delete.")


def _print_stages(everything: list[Holding]) -> None:
    stages = defaultdict(list)
    for holding in everything:
        stages[holding.stage].append(holding)
    if stages:
        print(f"{'stage':<20} {'artifacts':>9} {'size':>10}  last used")
    for name, members in stages.items():
        age = spoken_duration(max(0, time.time() - max(holding.last_used for holding in members)))
        print(f"{name:<20} {len(members):>9,} {decimal(_size(members)):>10}  {age} ago")


def _fields(holding: Holding) -> dict[str, Any]:
    return {
        "stage": holding.stage,
        "key": holding.key,
        "bytes": holding.size,
        "complete": holding.manifest is not None,
        "last_used": datetime.fromtimestamp(holding.last_used, UTC).isoformat(timespec="seconds"),
        "path": holding.path and str(holding.path),
        "in_bucket": holding.in_bucket,
    }


def _size(everything: Iterable[Holding]) -> int:
    return sum(holding.size for holding in everything)


def _amount(everything: list[Holding]) -> str:
    return f"{counted(len(everything), 'artifact')}, {decimal(_size(everything))}"
