import base64
import json
from http.server import BaseHTTPRequestHandler

import pytest
from huggingface_hub import constants

from lmkiln.errors import KilnError
from lmkiln.tasks.convert_tokenizer import convert_source
from lmkiln.tokenizer.report import describe_conversion
from tests.hub_stand_in import serving


class TakesPullRequests(BaseHTTPRequestHandler):
    """For the one repo owner/model."""

    def do_POST(self):
        sent, status, headers, answer = self.rfile.read(int(self.headers["Content-Length"])), 200, {}, {}
        if not self.path.startswith("/api/models/owner/model/"):
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/preupload/" in self.path:
            files = json.loads(sent)["files"]
            answer = {
                "files": [{"path": each["path"], "uploadMode": "regular", "shouldIgnore": False} for each in files]
            }
        else:
            self.server.commits.append((self.path, [json.loads(line) for line in sent.splitlines()]))
            page = f"{self.server.url}/owner/model"
            answer = {"commitUrl": f"{page}/commit/1", "commitOid": "1", "pullRequestUrl": f"{page}/discussions/7"}
        body = json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch):
    with serving(TakesPullRequests) as server:
        server.commits = []
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        yield server


def propose(source, out, repo):
    return convert_source(str(source), out, None, None, [], repo, False)


def test_the_verified_file_alone_is_proposed_and_its_revision_is_printed(hub, trained, tmp_path):
    result = propose(trained["bpe"], tmp_path, "owner/model")
    [(address, (_, file))] = hub.commits
    assert address == "/api/models/owner/model/commit/main?create_pr=1"
    assert file["value"]["path"] == "tokenizer.json"
    assert base64.b64decode(file["value"]["content"]) == (tmp_path / "tokenizer.json").read_bytes()
    assert '("owner/model", revision="refs/pr/7")' in describe_conversion(result)[-1]


def test_a_missing_repo_is_named_and_the_conversion_is_kept(hub, trained, tmp_path):
    with pytest.raises(KilnError, match=r"(?s)is in .*no pull request.*no repo owner/other"):
        propose(trained["bpe"], tmp_path, "owner/other")
    assert (tmp_path / "tokenizer.json").is_file()
