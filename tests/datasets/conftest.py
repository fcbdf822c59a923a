import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from hypothesis import strategies as st

REAL_DATA_DIRECTORY = os.environ.get("BPROP_DATA")


class MirrorHandler(BaseHTTPRequestHandler):
    """A handler that serves `server.files`. Each request consumes a `server.failures` entry."""

    def do_GET(self):
        self.server.requests.append(self.path)
        body = self.server.files.get(self.path)
        failure = self.server.failures.pop(0) if self.server.failures else None
        if body is None:
            self.send_error(404)
        elif isinstance(failure, int):
            self.send_response(failure)
            if self.server.retry_after:
                self.send_header("Retry-After", self.server.retry_after)
            self.end_headers()
        elif failure != "disconnect":
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            invalid_bodies = {"truncate": body[: len(body) // 2], "corrupt": body[::-1]}
            self.wfile.write(invalid_bodies.get(failure, body))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def loopback_server():
    with HTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def mirror(loopback_server, monkeypatch, tmp_path):
    """Give each test an empty cache and an empty loopback mirror, to prevent network access."""
    loopback_server.files, loopback_server.requests = {}, []
    loopback_server.failures, loopback_server.retry_after = [], None
    monkeypatch.setenv("BPROP_MIRROR", loopback_server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("BPROP_DATA", raising=False)
    return loopback_server


@pytest.fixture(scope="session")
def real_data_directory():
    if not REAL_DATA_DIRECTORY:
        pytest.skip("BPROP_DATA does not name a directory with the real data")
    return Path(REAL_DATA_DIRECTORY)


@pytest.fixture(scope="session")
def sample_path(tmp_path_factory):
    """A path that each example of a property test overwrites."""
    return tmp_path_factory.mktemp("scratch") / "sample.txt"


@pytest.fixture(scope="session")
def file_variants():
    """Return a strategy that encodes `rows` with varying separators, line endings and padding."""

    @st.composite
    def draw_file_variant(draw, rows, separators=(" ", "\t", "   ")):
        byte_order_mark = draw(st.sampled_from(["", "\ufeff"]))
        separator = draw(st.sampled_from(separators))
        newline = draw(st.sampled_from(["\n", "\r\n", "\r"]))
        ending = draw(st.sampled_from(["", " ", "\t", newline, f"{newline} {newline}"])) + newline
        padding = st.sampled_from(["", ending])
        text = ending.join(separator.join(row) for row in rows)
        return (byte_order_mark + draw(padding) + text + draw(padding)).encode()

    return draw_file_variant
