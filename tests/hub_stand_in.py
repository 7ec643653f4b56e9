"""The Hub's API on loopback, for the real client to talk to."""

import base64
import hashlib
import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import yaml

REPO = r"(?P<repo>[^/]+/[^/]+)"
API = re.compile(rf"/api/(?P<kind>model|dataset)s/{REPO}(?:/(?P<call>[a-z-]+)(?:/(?P<ref>[^/]+)/?(?P<path>.*))?)?")
FILE = re.compile(rf"/(?:(?P<kind>dataset)s/)?{REPO}/(?P<call>resolve)/(?P<ref>[^/]+)/(?P<path>.+)")
LISTED_AT_ONCE = 1000
LICENSES = ("apache-2.0", "mit", "cc-by-4.0", "other")


class HubStandIn:
    """`token` may write to the repos of `me`, and `read_token` only read them."""

    token, read_token = "hf_made_up_to_write", "hf_made_up_to_read"

    def __init__(self, url):
        self.url = url
        self.refs, self.commits, self.large_files = {}, {}, {}
        self.tags, self.messages, self.pull_requests = defaultdict(dict), defaultdict(list), []
        self.gated, self.private = set(), set()
        # `status` answers everything, and `failing` those paths that hold one of its keys.
        self.status, self.failing = None, {}
        # For paths that hold a key: the headers of a 429 that is answered once.
        self.throttled = {}
        self.serves_xet, self.xet_files = False, {}
        self.requests, self.sent = [], []

    @property
    def environment(self):
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": self.token, "HF_HUB_DISABLE_XET": "1"}

    def add_commit(self, repo, files, kind="model", ref="main"):
        files = {name: data if isinstance(data, bytes) else data.encode() for name, data in files.items()}
        refs = self.refs.setdefault((kind, repo), {})
        commit = hashlib.sha1(repr((repo, len(refs), [_oid(data) for data in files.values()])).encode()).hexdigest()
        self.commits[commit] = files
        refs.update({ref: commit, commit: commit})
        return commit

    def head(self, repo):
        return self.refs["model", repo]["main"]

    def files(self, repo, tag=None):
        return self.commits[self.tags[repo][tag] if tag else self.head(repo)]

    def downloads(self):
        return [found["path"] for method, path in self.requests if method == "GET" and (found := FILE.fullmatch(path))]

    def answer(self, url, sent, token):
        """Status, headers and body."""
        if status := self.status or next((code for part, code in self.failing.items() if part in url.path), None):
            return status, {}, b"{}"
        if part := next((part for part in self.throttled if part in url.path), None):
            return 429, self.throttled.pop(part), b"{}"
        if asked := API.fullmatch(url.path) or FILE.fullmatch(url.path):
            return self._about_repo(asked, url, sent, token)
        if url.path.startswith("/xet/"):
            return self._xet(url.path)
        if url.path.startswith("/large/"):
            self.large_files[hashlib.sha256(sent).hexdigest()] = sent
            return _json({})
        if url.path == "/api/validate-yaml":
            return _validate(json.loads(sent)["content"])
        if url.path == "/api/whoami-v2" and token in (self.token, self.read_token):
            role = "write" if token == self.token else "read"
            return _json({"name": "me", "orgs": [], "auth": {"accessToken": {"role": role}}})
        if url.path == "/api/repos/create":
            return self._create(json.loads(sent), token)
        if url.path.endswith(".git/info/lfs/objects/batch"):
            return _json({"objects": [each | self._how_to_send(each["oid"]) for each in json.loads(sent)["objects"]]})
        return 401 if url.path == "/api/whoami-v2" else 404, {}, b""

    def _about_repo(self, asked, url, sent, token):
        repo, call, path = asked["repo"], asked["call"], unquote(asked["path"] or "")
        refs = self.refs.get((asked["kind"] or "model", repo))
        if not refs or (repo in self.private and token not in (self.token, self.read_token)):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if call == "auth-check":
            return self._refusal(repo, token) or _json({})
        if not (commit := (refs | self.tags[repo]).get(unquote(asked["ref"] or "main"))):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if call in ("preupload", "commit", "tag"):
            proposes = "create_pr=1" in url.query
            return (not proposes and self._refusal(repo, token)) or self._write(call, repo, commit, sent, proposes)
        return self._read(call, repo, commit, path, url, sent)

    def _read(self, call, repo, commit, path, url, sent):
        files = self.commits[commit]
        if call == "resolve":
            return self._file(repo, commit, files, path)
        if call == "tree":
            return _page(_tree(files, path, "recursive=true" in url.query.lower()), self.url, url)
        if call == "paths-info":
            paths = parse_qs(sent.decode()).get("paths", [])
            return _json([entry for entry in _entries(files) if entry["path"] in paths])
        if call == "refs":
            tags = [{"name": tag, "ref": f"refs/tags/{tag}", "targetCommit": at} for tag, at in self.tags[repo].items()]
            return _json({"branches": [], "converts": [], "tags": tags})
        siblings = [_sibling(name, data) for name, data in files.items()][:LISTED_AT_ONCE]
        return _json({"id": repo, "sha": commit, "private": repo in self.private, "siblings": siblings})

    def _file(self, repo, commit, files, path):
        # As on the Hub, a gated repo shows its listing and refuses its files.
        if repo in self.gated:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if path not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_oid(files[path])}"'}
        if self.serves_xet:
            self.xet_files[name := hashlib.sha256(files[path]).hexdigest()] = files[path]
            headers |= {"X-Xet-Hash": name, "X-Xet-Refresh-Route": f"{self.url}/xet/token"}
        return 200, headers, files[path]

    def _xet(self, path):
        """Each file is one xorb of one chunk, which is not compressed."""
        if path == "/xet/token":
            access = {"X-Xet-Cas-Url": f"{self.url}/xet", "X-Xet-Access-Token": "made-up"}
            return 200, access | {"X-Xet-Token-Expiration": str(2**33)}, b"{}"
        name = path.rpartition("/")[2]
        if name not in self.xet_files or "/v2/" in path:
            return 404, {}, b""
        size = len(data := self.xet_files[name])
        xorb = 2 * (b"\0" + size.to_bytes(3, "little")) + data
        if "/xorbs/" in path:
            return 206, {}, xorb
        chunks = {"range": {"start": 0, "end": 1}}
        place = {"url": f"{self.url}/xet/xorbs/{name}", "url_range": {"start": 0, "end": len(xorb) - 1}}
        terms = [{"hash": name, "unpacked_length": size, **chunks}]
        return _json({"offset_into_first_range": 0, "terms": terms, "fetch_info": {name: [chunks | place]}})

    def _refusal(self, repo, token):
        if token not in (self.token, self.read_token):
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        if token != self.token or not repo.startswith("me/"):
            return 403, {"X-Error-Message": "No right to write here"}, b""
        return None

    def _create(self, asked, token):
        repo = f"{asked['organization']}/{asked['name']}"
        if refusal := self._refusal(repo, token):
            return refusal
        if is_new := ("model", repo) not in self.refs:
            self.add_commit(repo, {".gitattributes": "*.safetensors filter=lfs"})
            self.private |= {repo} if asked.get("visibility") == "private" else set()
        return _json({"url": f"{self.url}/{repo}"}, 200 if is_new else 409)

    def _how_to_send(self, oid):
        link = f"{self.url}/large/{oid}?signature=made-up-signature"
        return {} if oid in self.large_files else {"actions": {"upload": {"href": link}}}

    def _write(self, call, repo, commit, sent, proposes):
        if call == "preupload":
            modes = {
                each["path"]: "lfs" if _is_large(each["path"]) else "regular" for each in json.loads(sent)["files"]
            }
            return _json(
                {"files": [{"path": at, "uploadMode": how, "shouldIgnore": False} for at, how in modes.items()]}
            )
        if call == "tag":
            tag = json.loads(sent)["tag"]
            return _json({}, 409) if tag in self.tags[repo] else _json(self.tags[repo].setdefault(tag, commit))
        header, *changes = map(json.loads, sent.splitlines())
        if header["value"].get("parentCommit", commit) != commit:
            return 412, {"X-Error-Message": "A commit has happened since"}, b""
        ref = f"refs/pr/{len(self.pull_requests) + 1}" if proposes else "main"
        commit = self.add_commit(repo, self._changed(self.commits[commit], changes), ref=ref)
        if proposes:
            self.pull_requests.append(commit)
        else:
            self.messages[repo].append(header["value"]["summary"])
        links = {"commitUrl": f"commit/{commit}", "pullRequestUrl": f"discussions/{len(self.pull_requests)}"}
        return _json({"commitOid": commit} | {key: f"{self.url}/{repo}/{link}" for key, link in links.items()})

    def _changed(self, files, changes):
        files = dict(files)
        for change in changes:
            value = change["value"]
            if change["key"] == "deletedFile":
                del files[value["path"]]
            else:
                is_large = change["key"] == "lfsFile"
                files[value["path"]] = (
                    self.large_files[value["oid"]] if is_large else base64.b64decode(value["content"])
                )
        return files


def _json(value, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(value).encode()


def _oid(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _is_large(name):
    return name.endswith((".safetensors", ".bin"))


def _sibling(name, data):
    pointer = {"lfs": {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}}
    return {"rfilename": name, "size": len(data)} | (pointer if _is_large(name) else {"blobId": _oid(data)})


def _validate(card):
    header = re.match(r"---\r?\n(.*?)\n---", card, re.DOTALL)
    metadata = (header and yaml.safe_load(header[1])) or {}
    wrong = {
        "license": metadata.get("license", "mit") not in LICENSES,
        "language": not all(isinstance(code, str) and len(code) <= 3 for code in metadata.get("language", [])),
        "base_model": not re.fullmatch(REPO, metadata.get("base_model", "a/b")),
    }
    errors = [{"message": f'"{key}" is not valid'} for key, is_wrong in wrong.items() if is_wrong]
    return _json({"errors": errors}, 400 if errors else 200)


def _entries(files):
    folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
    return [{"type": "directory", "path": name, "oid": "0" * 40, "size": 0} for name in sorted(folders)] + [
        {"type": "file", "path": name, "oid": _oid(data), "size": len(data)} for name, data in files.items()
    ]


def _tree(files, folder, recursive):
    prefix = f"{folder}/" if folder else ""
    below = [entry for entry in _entries(files) if entry["path"].startswith(prefix)]
    return [entry for entry in below if recursive or "/" not in entry["path"].removeprefix(prefix)]


def _page(entries, origin, url):
    if not entries:
        return 404, {"X-Error-Code": "EntryNotFound"}, b""
    start = int(parse_qs(url.query).get("cursor", [0])[-1])
    status, headers, body = _json(entries[start : (stop := start + LISTED_AT_ONCE)])
    more = {"Link": f'<{origin}{url.path}?{url.query}&cursor={stop}>; rel="next"'} if stop < len(entries) else {}
    return status, headers | more, body


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, sent = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.hub.requests.append((self.command, url.path))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, headers, body = self.server.hub.answer(url, sent, token)
        if status == 200 and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            headers |= {"Content-Range": f"bytes {asked[1]}-{asked[2]}/{len(body)}"}
            status, body = 206, body[int(asked[1]) : int(asked[2]) + 1]
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.hub.sent.append(len(body))
            self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_GET

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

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
def hub_stand_in(hf_home, logged_in=False, monkeypatch=None):
    """Points the client at it, with an empty cache, in this process and in its children.

    A test that patches the same settings must give its `monkeypatch`. That may be undone after this block, and would
    then put back the address of a server that is gone, for all later tests.
    """
    from huggingface_hub import constants, hf_api

    with serving(_Handler) as server, pytest.MonkeyPatch.context() as own:
        patch = monkeypatch or own
        server.hub = HubStandIn(server.url)
        folders = {"HF_HOME": hf_home, "HF_HUB_CACHE": hf_home / "hub", "HF_TOKEN_PATH": hf_home / "token"}
        for name, value in (server.hub.environment | folders).items():
            patch.setenv(name, str(value))
        if not logged_in:
            patch.delenv("HF_TOKEN")
        for name, value in folders.items():
            patch.setattr(constants, name, str(value))
        patch.setattr(constants, "ENDPOINT", server.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        patch.setattr(hf_api.api, "endpoint", server.url)
        # It would keep the first address that it met.
        patch.setattr("transformers.utils.hub._hf_api", None)
        yield server.hub
