import pytest
from prefect.settings import Settings

from lmkiln.runtime.addresses import flow_run_page


@pytest.mark.parametrize(
    "api", ["https://api.prefect.cloud/api/accounts/1a-2b/workspaces/3c-4d", "https://example.com/prefect/api"]
)
def test_a_link_to_a_run_begins_as_prefects_own(api, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", api)
    monkeypatch.delenv("PREFECT_UI_URL", raising=False)
    assert flow_run_page("5e") == f"{Settings().ui_url}/runs/flow-run/5e"
