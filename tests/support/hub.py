"""A stand-in for the Hugging Face hub on this machine, which serves files from memory and logs what is asked of it."""

import base64
import contextlib
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_API = re.compile(r"/api/(?:datasets|models)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_WRITE = re.compile(r"/api/models/([^/]+/[^/]+)/(preupload|commit|branch)/(.+)")
TOKEN = "hf_stand_in"
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def _sha(content):
    return hashlib.sha1(content).hexdigest()


def _entries(files):
    entries = {name: {"type": "file", "size": len(data), "oid": _sha(data)} for name, data in files.items()}
    entries |= {name.rpartition("/")[0]: {"type": "directory", "oid": "0" * 40} for name in files if "/" in name}
    return [entry | {"path": name} for name, entry in entries.items()]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def _send_file(self, content, **headers):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not wanted:
            return self._reply(content, **headers)
        start = int(wanted[1])
        piece = content[start : int(wanted[2] or len(content)) + 1]
        return self._reply(
            piece, 206, Content_Range=f"bytes {start}-{start + len(piece) - 1}/{len(content)}", **headers
        )

    def _write(self, path, body):
        """Create a repository or commit to it. Every file is taken inline, as the hub takes small ones."""
        hub = self.server.hub
        if path == "/api/validate-yaml":
            return self._reply({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            if name not in hub.repositories:
                hub.created[name] = asked
                hub.commit(name, {})
            return self._reply({"url": f"{hub.url}/{name}"})
        name, verb, branch = _WRITE.fullmatch(path).groups()
        revisions = hub.repositories[name]
        if verb == "branch":
            revisions.setdefault(branch, revisions["main"])
            return self._reply({})
        if verb == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self._reply({"files": [modes | {"path": file["path"]} for file in json.loads(body)["files"]]})
        files = dict(revisions[branch][1])
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        hub.commit(name, files, branch=branch)
        return self._reply({"commitOid": "0" * 40, "commitUrl": f"{hub.url}/{name}/commit/{'0' * 40}"})

    def _answer(self):
        hub, url = self.server.hub, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if hub.failing_with:
            return self._reply({"error": "try again later"}, hub.failing_with)
        if url.path.endswith("/commit/main") and hub.stalls:
            hub.is_stalling.set()
            return time.sleep(60)
        if url.path in ("/api/repos/create", "/api/validate-yaml") or _WRITE.fullmatch(url.path):
            return self._write(url.path, body)
        form = parse_qs(body)
        if match := _API.fullmatch(url.path):
            name, verb, revision, path = match.groups()
        elif match := _FILE.fullmatch(url.path):
            (name, revision, path), verb = match.groups(), "resolve"
        if not match or name not in hub.repositories:
            return self._reply({}, 404, X_Error_Code="RepoNotFound")
        revision, path = unquote(revision or "main"), unquote(path or "")
        hub.requests.append((self.command, verb, revision, path))
        if revision not in hub.repositories[name]:
            return self._reply({}, 404, X_Error_Code="RevisionNotFound")
        commit, files = hub.repositories[name][revision]
        if verb == "resolve" and path in files:
            time.sleep(hub.delays.get(path, 0) * (self.command == "GET"))
            return self._send_file(files[path], X_Repo_Commit=commit, ETag=f'"{_sha(files[path])}"')
        if verb == "paths-info":
            return self._reply([entry for entry in _entries(files) if entry["path"] in form.get("paths", [])])
        if verb == "tree":
            below = [entry for entry in _entries(files) if entry["path"].startswith(f"{path}/" * bool(path))]
            if "recursive=true" not in url.query.lower():
                below = [entry for entry in below if entry["path"].rpartition("/")[0] == path]
            if below:
                return self._reply(below)
        if verb in ("resolve", "tree"):
            return self._reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self._reply({"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]})

    do_GET = do_HEAD = do_POST = _answer


class Hub:
    def __init__(self, url, home):
        self.url, self.repositories, self.requests, self.delays, self.created = url, {}, [], {}, {}
        self.failing_with, self.stalls, self.is_stalling = None, False, threading.Event()
        self.environment = {
            "HF_ENDPOINT": url,
            "HF_HOME": str(home / "hf"),
            "HF_HUB_CACHE": str(home / "hf" / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "ZEROTUNE_CACHE": str(home / "zerotune"),
            "NO_PROXY": "127.0.0.1",
        }

    def commit(self, name, files, tag=None, branch="main"):
        """Make these files the content of a branch."""
        commit = _sha(repr(files).encode())
        self.repositories.setdefault(name, {}).update(dict.fromkeys((branch, commit, tag), (commit, files)))

    def files(self, name):
        return self.repositories[name]["main"][1]

    def downloads(self, suffix):
        return sorted(path for method, _, _, path in self.requests if method == "GET" and path.endswith(suffix))


@contextlib.contextmanager
def serving(home):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub(f"http://127.0.0.1:{server.server_port}", home)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
