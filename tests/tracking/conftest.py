import uuid

import pytest

from lmkiln.tracking.client import connection


@pytest.fixture(autouse=True)
def home():
    """The session's, since a new MLflow database takes seconds. Each test has an experiment of its own."""


@pytest.fixture
def name():
    return f"model-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def client():
    with connection() as client:
        yield client
