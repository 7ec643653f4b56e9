import os
import socket

import pytest
from huggingface_hub import constants

from lmkiln.recipe.data import Origin
from lmkiln.sources import downloads
from lmkiln.sources.resolving import resolve_source
from tests.hub_stand_in import hub_stand_in


@pytest.fixture
def resolve():
    def resolve(source, **settings):
        source = list(map(str, source)) if isinstance(source, list) else str(source)
        return resolve_source(Origin(source=source, **settings))

    return resolve


@pytest.fixture
def contents():
    return lambda source: {file.name: file.path.read_bytes() for file in source.files}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_stand_in(tmp_path / "hf", monkeypatch=monkeypatch) as stand_in:
        yield stand_in


@pytest.fixture
def dead_url():
    """A port that is ours, and where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    for name in ("PAUSES", "PAUSES_FOR_A_BUSY_SERVER"):
        monkeypatch.setattr(downloads, name, (0,) * len(getattr(downloads, name)))


@pytest.fixture(autouse=True, scope="module")
def leaving_the_real_hub_in_place():
    before = constants.ENDPOINT, os.environ.get("HF_HUB_DISABLE_XET")
    yield
    assert before == (constants.ENDPOINT, os.environ.get("HF_HUB_DISABLE_XET"))
