"""Tokenizer conversion as a flow."""

import logging
from pathlib import Path
from typing import Any

from prefect import flow

from lmkiln.orchestration.reporting import reported, run_name
from lmkiln.tokenizer.stages import describe_conversion

log = logging.getLogger(__name__)


@flow(name="convert-tokenizer", flow_run_name=run_name, persist_result=False)
@reported
def convert_tokenizer(
    source: str,
    out: str,
    revision: str | None = None,
    pattern: str | None = None,
    check: list[str] | None = None,
    open_pr: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Convert a tokenizer's file, folder or Hub repo to a verified tokenizer.json in the folder `out`."""
    from lmkiln.pipeline.tokenizer_conversion import convert_source

    result = convert_source(source, Path(out), revision, pattern, check or [], open_pr, overwrite)
    for line in describe_conversion(result):
        log.info("%s", line)
    return result
