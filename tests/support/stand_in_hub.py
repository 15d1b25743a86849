"""As much of the Hugging Face hub as `datasets` needs, on loopback. Each commit of its one data set is a folder."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

NAME = "someone/things"


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}
        self.downloads = []

    def commit(self, folder):
        """Make the folder the newest commit, and return its hash."""
        self.head = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[self.head] = Path(folder).absolute()
        return self.head

    def environment(self, home):
        """The package would count each download at another host."""
        endpoint = f"http://127.0.0.1:{self.server_port}"
        quiet = {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        return {"HF_ENDPOINT": endpoint, "HF_HOME": str(Path(home).absolute()), "HF_TOKEN": None, **quiet}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        found = re.fullmatch(rf"(?:/api)?/datasets/{NAME}(?:/(revision|tree|resolve|paths-info)/([^/]+)/?(.*))?", path)
        kind, revision, file = found.groups() if found else (None, "none", None)
        commit = self.server.head if revision in (None, "main") else revision
        if commit not in self.server.commits:
            return self._send(404, b"{}", {"X-Error-Code": "RevisionNotFound" if found else "RepoNotFound"})
        root = self.server.commits[commit]
        if kind == "resolve":
            return self._send_file(root / file, commit)
        entries = [_entry(each, root) for each in sorted(root.rglob("*"))]
        if kind == "tree":
            is_deep = "recursive=true" in self.path.lower()
            within = [each for each in entries if each["path"].startswith(f"{file}/".lstrip("/"))]
            answer = [each for each in within if is_deep or each["path"].rpartition("/")[0] == file]
        elif kind == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            answer = [each for each in entries if f"paths={each['path']}&" in f"{asked}&"]
        else:
            files = [{"rfilename": each["path"]} for each in entries if each["type"] == "file"]
            answer = {"id": NAME, "sha": commit, "private": False, "siblings": files}
        return self._send(200, json.dumps(answer).encode(), {"Content-Type": "application/json"})

    do_HEAD = do_POST = do_GET

    def _send_file(self, path, commit):
        if not path.is_file():
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.downloads.append(path.name)
        return self._send(200, path.read_bytes(), {"X-Repo-Commit": commit, "ETag": f'"{_oid(path)}"'})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _oid(path):
    return hashlib.sha1(path.read_bytes() if path.is_file() else b"").hexdigest()


def _entry(path, root):
    kind = "file" if path.is_file() else "directory"
    return {"type": kind, "path": str(path.relative_to(root)), "size": path.stat().st_size, "oid": _oid(path)}
