import pytest

from lmkiln.orchestration.service_process import is_own

OWN = {"host": "127.0.0.1:4200"}


@pytest.mark.parametrize(
    "headers",
    [
        OWN,
        OWN | {"origin": "http://127.0.0.1:4200", "sec-fetch-site": "same-origin"},
        OWN | {"origin": "http://localhost:4200", "sec-fetch-site": "cross-site"},
        OWN | {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"},
        {"host": "localhost:9000", "origin": "http://localhost:9000"},
        {"host": "[::1]:9000"},
    ],
)
def test_programs_own_pages_links_and_tunnels_are_let_in(headers):
    assert is_own(headers)


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"host": "localhost.site.invalid:4200"},
        {"host": "site.invalid:4200", "origin": "http://site.invalid:4200", "sec-fetch-site": "same-origin"},
        OWN | {"origin": "null"},
        OWN | {"origin": "http://127.0.0.1:42000"},
        OWN | {"origin": "https://site.invalid", "sec-fetch-dest": "document"},
        OWN | {"sec-fetch-site": "cross-site", "sec-fetch-dest": "iframe"},
        OWN | {"sec-fetch-site": "same-site", "sec-fetch-dest": "script"},
    ],
)
def test_other_names_other_pages_and_embedding_are_not(headers):
    assert not is_own(headers)
