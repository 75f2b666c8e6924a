"""The part of the Hugging Face hub that a download uses, on a loopback port."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


class MockHub(ThreadingHTTPServer):
    """Serves `repositories`: each a mapping of file names to bytes.

    `faults` maps a repository to "gated", an HTTP status, "cut" (the network fails halfway through
    a file) or "stall" (a download stops halfway, sets `stalled` and waits for the hub to close).
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.faults, self.requests = {}, {}, []
        self.stalled, self.closing = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def downloads(self):
        gets = [path for method, path, _ in self.requests if method == "GET"]
        return [path.partition(f"/{COMMIT}/")[2] for path in gets if COMMIT in path]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers))
        parts = self.path.removeprefix("/api/models").split("/", 5)
        name = "/".join(parts[1:3])
        fault = hub.faults.get(name)
        if isinstance(fault, int):
            self.reply(fault)
        elif name not in hub.repositories:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": file} for file in hub.repositories[name]]
            info = {"id": name, "sha": COMMIT, "siblings": siblings}
            self.reply(200, body=json.dumps(info).encode())
        elif fault == "gated":
            self.reply(403, {"X-Error-Code": "GatedRepo"})
        else:
            self.send_file(name, hub.repositories[name][parts[5]], fault)

    do_HEAD = do_GET

    def send_file(self, name, body, fault):
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        if not fault or self.command == "HEAD":
            return self.reply(200, headers, body)
        self.reply(200, headers | {"Content-Length": len(body)}, body[: len(body) // 2])
        if fault == "cut":
            self.server.faults[name] = 502
            return None
        self.server.stalled.set()
        return self.server.closing.wait()

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
