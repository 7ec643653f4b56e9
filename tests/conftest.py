import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Or the import would read the keys of whoever runs the tests.
os.environ["PYTHON_DOTENV_DISABLED"] = "1"
import lmkiln  # noqa: F401 (turns the dependencies' telemetry off before a test imports them)

pytest_plugins = ["tests.s3_stand_in"]
SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# No test may reach the services or the cloud account of whoever runs it.
for name in [name for name in os.environ if name.startswith(("LMKILN_", "PREFECT_API", "MLFLOW_TRACKING"))]:
    del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the real inputs in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    """Where fixtures that outlive a test keep their state."""
    os.environ["LMKILN_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("LMKILN_HOME", str(folder))
    return folder
