import pytest

from lmkiln.pipeline.tokenizer_conversion import convert_source
from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.stages import describe_conversion
from tests.hub_stand_in import hub_stand_in


@pytest.fixture
def hub(tmp_path_factory):
    with hub_stand_in(tmp_path_factory.mktemp("hf"), logged_in=True) as hub:
        hub.add_commit("owner/model", {"config.json": "{}"})
        yield hub


def propose(source, out, repo):
    return convert_source(str(source), out, None, None, [], repo, False)


def test_the_verified_file_alone_is_proposed_and_its_revision_is_printed(hub, trained, tmp_path):
    result = propose(trained["bpe"], tmp_path, "owner/model")
    [proposed], before = hub.pull_requests, {"config.json": b"{}"}
    assert hub.commits[proposed] == before | {"tokenizer.json": (tmp_path / "tokenizer.json").read_bytes()}
    assert hub.files("owner/model") == before
    assert '("owner/model", revision="refs/pr/1")' in describe_conversion(result)[-1]


def test_a_missing_repo_is_named_and_the_conversion_is_kept(hub, trained, tmp_path):
    with pytest.raises(KilnError, match=r"(?s)is in .*no pull request.*no repo owner/other"):
        propose(trained["bpe"], tmp_path, "owner/other")
    assert (tmp_path / "tokenizer.json").is_file()
