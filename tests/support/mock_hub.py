"""The part of the Hugging Face hub that a download uses, on a loopback port."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40
CHUNK = 2**16


class MockHub(ThreadingHTTPServer):
    """Serves `repositories`: each a mapping of file names to bytes.

    `faults` maps a repository to "gated", an HTTP status, "cut" (the network fails halfway through
    a file) or "stall" (a download stops halfway, sets `stalled` and waits for the hub to close).

    With `xet`, files are served by the Xet protocol, each as one block (a "xorb") of uncompressed
    chunks. `before_chunk` is called before each chunk is sent, and may hold it back.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.faults, self.requests = {}, {}, []
        self.xet, self.xorbs, self.before_chunk = False, {}, lambda: None
        self.stalled, self.closing = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def downloads(self):
        gets = [path for method, path, _ in self.requests if method == "GET"]
        return [path.partition(f"/{COMMIT}/")[2] for path in gets if COMMIT in path]


def frame(chunk):
    """A version and the stored size, then no compression and the true size."""
    return (b"\0" + len(chunk).to_bytes(3, "little")) * 2 + chunk


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers))
        if self.path.startswith("/xet/"):
            return self.serve_xet(*self.path.split("/")[-2:])
        return self.serve_hub()

    def serve_hub(self):
        hub = self.server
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
        hub, digest = self.server, hashlib.sha256(body).hexdigest()
        headers = {"X-Repo-Commit": COMMIT, "ETag": digest}
        if hub.xet:
            hub.xorbs[digest] = body
            headers |= {"X-Xet-Hash": digest, "X-Xet-Refresh-Route": f"{hub.url}/xet/token/read"}
        if not fault or self.command == "HEAD":
            return self.reply(200, headers, body)
        self.reply(200, headers | {"Content-Length": len(body)}, body[: len(body) // 2])
        if fault == "cut":
            self.server.faults[name] = 502
            return None
        self.server.stalled.set()
        return self.server.closing.wait()

    def serve_xet(self, route, digest):
        hub = self.server
        if route == "token":
            token = {"X-Xet-Access-Token": "token", "X-Xet-Token-Expiration": 2**32}
            return self.reply(200, token | {"X-Xet-Cas-Url": f"{hub.url}/xet"})
        body = hub.xorbs[digest]
        chunks = [frame(body[start : start + CHUNK]) for start in range(0, len(body), CHUNK)]
        size = sum(map(len, chunks))
        if route == "xorbs":
            self.reply(206, {"Content-Length": size, "Content-Range": f"bytes 0-{size - 1}/{size}"})
            for chunk in chunks:
                hub.before_chunk()
                self.wfile.write(chunk)
            return None
        if not self.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            return self.reply(416)  # The client asks for 256 MB at a time, until none are left.
        every = {"start": 0, "end": len(chunks)}
        ranges = [{"chunks": every, "bytes": {"start": 0, "end": size - 1}}]
        reconstruction = {
            "offset_into_first_range": 0,
            "terms": [{"hash": digest, "unpacked_length": len(body), "range": every}],
            "xorbs": {digest: [{"url": f"{hub.url}/xet/xorbs/{digest}", "ranges": ranges}]},
        }
        return self.reply(200, body=json.dumps(reconstruction).encode())

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
