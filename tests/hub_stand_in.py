"""The read side of the Hub's API on loopback, for the real client to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

REPO = r"(?P<repo>[^/]+/[^/]+)"
API = re.compile(
    rf"/api/(?P<kind>model|dataset)s/{REPO}(?:/(?P<call>revision|tree|paths-info)/(?P<ref>[^/]+)/?(?P<path>.*))?"
)
FILE = re.compile(rf"/(?:(?P<kind>dataset)s/)?{REPO}/(?P<call>resolve)/(?P<ref>[^/]+)/(?P<path>.+)")


class HubStandIn:
    def __init__(self, url):
        self.url = url
        self.refs = {}
        self.commits = {}
        self.gated = set()
        self.status = None
        self.requests = []

    def add_commit(self, repo, files, kind="model", ref="main"):
        files = {name: data if isinstance(data, bytes) else data.encode() for name, data in files.items()}
        commit = hashlib.sha1(repr((repo, files)).encode()).hexdigest()
        self.commits[commit] = files
        self.refs.setdefault((kind, repo), {}).update({ref: commit, commit: commit})
        return commit

    def downloads(self):
        return [found["path"] for method, path in self.requests if method == "GET" and (found := FILE.fullmatch(path))]

    def answer(self, url, form):
        """Status, headers and body."""
        if self.status:
            return self.status, {}, b""
        if not (asked := API.fullmatch(url.path) or FILE.fullmatch(url.path)):
            return 404, {}, b""
        if not (refs := self.refs.get((asked["kind"] or "model", asked["repo"]))):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if not (commit := refs.get(unquote(asked["ref"] or "main"))):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files, path = self.commits[commit], unquote(asked["path"] or "")
        if asked["call"] == "resolve":
            return self._file(asked["repo"], commit, files, path)
        if asked["call"] == "tree":
            return _tree(files, path, "recursive=true" in url.query.lower())
        if asked["call"] == "paths-info":
            return _json([entry for entry in _entries(files) if entry["path"] in form.get("paths", [])])
        siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
        return _json({"id": asked["repo"], "sha": commit, "siblings": siblings})

    def _file(self, repo, commit, files, path):
        # As on the Hub, a gated repo shows its listing and refuses its files.
        if repo in self.gated:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if path not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(files[path]).hexdigest()}"'}, files[path]


def _json(value):
    return 200, {"Content-Type": "application/json"}, json.dumps(value).encode()


def _entries(files):
    folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
    return [{"type": "directory", "path": name, "oid": "0" * 40, "size": 0} for name in sorted(folders)] + [
        {"type": "file", "path": name, "oid": hashlib.sha1(data).hexdigest(), "size": len(data)}
        for name, data in files.items()
    ]


def _tree(files, folder, recursive):
    prefix = f"{folder}/" if folder else ""
    below = [entry for entry in _entries(files) if entry["path"].startswith(prefix)]
    if not below:
        return 404, {"X-Error-Code": "EntryNotFound"}, b""
    return _json([entry for entry in below if recursive or "/" not in entry["path"].removeprefix(prefix)])


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, sent = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.hub.requests.append((self.command, url.path))
        status, headers, body = self.server.hub.answer(url, parse_qs(sent.decode()))
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *args):
        pass


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def hub_stand_in(hf_home):
    """Points the client at it, with an empty cache, in this process and in its children."""
    from huggingface_hub import constants

    with serving(_Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.hub = HubStandIn(server.url)
        patch.setenv("HF_ENDPOINT", server.url)
        patch.setenv("HF_HOME", str(hf_home))
        patch.setenv("HF_HUB_CACHE", str(hf_home / "hub"))
        patch.setenv("HF_HUB_DISABLE_XET", "1")
        patch.delenv("HF_TOKEN", raising=False)
        patch.setattr(constants, "ENDPOINT", server.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(hf_home / "hub"))
        yield server.hub
