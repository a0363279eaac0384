"""Loopback servers that replace the Hugging Face hub and insightface's release page."""

import hashlib
import json
import select
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DEFAULT_COMMIT = "a" * 40


@dataclass(frozen=True)
class Response:
    """An HTTP response that ModelServer sends."""

    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    sent_byte_count: int | None = None
    """If set, the connection closes after this many bytes of `body`."""


class _RequestHandler(BaseHTTPRequestHandler):
    """Sends the responses of its ModelServer, and logs nothing."""

    def do_HEAD(self):
        self._send_headers()

    def do_GET(self):
        response = self._send_headers()
        self.wfile.write(response.body[: response.sent_byte_count])

    def log_message(self, *_):
        pass

    def _send_headers(self):
        """Send the status line and the headers, and return the whole Response."""
        path, _, _query = self.path.partition("?")
        response = self.server.get_response(self.command, path)
        self.send_response(response.status)
        for name, value in {"Content-Length": len(response.body), **response.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        return response


class ModelServer(ThreadingHTTPServer):
    """Serves hub repositories and packs inside a `with` block, and records each request as (method, path)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self._responses = {}
        self._overrides = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add_repository(self, repository, files, commit=DEFAULT_COMMIT):
        """Publish `files`, a mapping from name to bytes, as `commit`, and move `main` to it."""
        etags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        info = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": etags[name]} for name in files]
        api_path = f"/api/models/{repository}"
        self._responses[api_path] = Response(json.dumps(info).encode())
        for revision in ("main", commit):
            self._responses[f"{api_path}/revision/{revision}"] = self._responses[api_path]
            self._responses[f"{api_path}/tree/{revision}"] = Response(json.dumps(tree).encode())
            prefix = f"/{repository}/resolve/{revision}/"
            self._responses = {path: value for path, value in self._responses.items() if not path.startswith(prefix)}
            for name, content in files.items():
                headers = {"ETag": etags[name], "X-Repo-Commit": commit}
                self._responses[prefix + name] = Response(content, headers=headers)

    def add_pack(self, name, archive):
        """Publish the zip bytes `archive` as the insightface model pack `name`."""
        self._responses[f"/{name}.zip"] = Response(archive)

    def override_responses(self, method, path_suffix, responses):
        """Answer the next `method` requests for a path that ends in `path_suffix` with `responses`, one each."""
        self._overrides[method, path_suffix] = list(responses)

    def get_response(self, method, path):
        """Record the request, and return its next override, the published response or the hub's 404."""
        self.requests.append((method, path))
        for (override_method, path_suffix), responses in self._overrides.items():
            if responses and method == override_method and path.endswith(path_suffix):
                return responses.pop(0)
        error_code = "RepoNotFound" if path.startswith("/api/") else "EntryNotFound"
        return self._responses.get(path, Response(status=404, headers={"X-Error-Code": error_code}))

    def list_downloads(self):
        """Return the name of each file that was requested with GET, relative to its repository."""
        paths = [path for method, path in self.requests if method == "GET" and not path.startswith("/api/")]
        return [path.split("/", 5)[-1] for path in paths]


class SilentServer:
    """Completes TCP handshakes until its `with` block ends, and never responds."""

    def __init__(self):
        self._socket = socket.create_server(("127.0.0.1", 0))
        _, port = self._socket.getsockname()
        self.url = f"http://127.0.0.1:{port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()

    def drain_connections(self):
        """Close the connections made since the last call, and return their count."""
        connection_count = 0
        while self._has_pending_connection():
            connection, _ = self._socket.accept()
            connection.close()
            connection_count += 1
        return connection_count

    def _has_pending_connection(self):
        readable_sockets, _, _ = select.select([self._socket], [], [], 0)
        return bool(readable_sockets)
