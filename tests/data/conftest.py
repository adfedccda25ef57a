import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache folder of the test's own."""
    folder = tmp_path / "cache"
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *args, **kwargs: folder)
    return folder


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        body, fault = self.server.files.get(self.path), self.server.fault
        if fault == "silent":
            self.server.finished.wait()
        elif body is None:
            self.send_error(404)
        else:
            self.send_response(200)
            if fault != "unsized":
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            half = body[: len(body) // 2]
            self.wfile.write({"cut": half, "stall": half, "corrupt": body[::-1]}.get(fault, body))
            if fault == "stall":
                self.server.finished.wait()

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    """A loopback server of `files`, which misbehaves as `fault` says."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.fault, server.finished = {}, [], None, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.fixture(autouse=True)
def _no_outside_copies(monkeypatch, tmp_path):
    monkeypatch.setattr("maml.data.sets.fashion_mnist.DEBIAN_FOLDER", tmp_path / "debian")
