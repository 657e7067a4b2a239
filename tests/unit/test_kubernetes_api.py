"""The client of the API server, against a server that drops idle connections and lets tokens expire."""

import http.server
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from farcast.transport.kubernetes.api import Api


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.connections.add(self.connection)
        if self.path.startswith("/together"):
            self.server.together.wait(10)
        self.send_response(200 if self.headers["Authorization"] == f"Bearer {self.server.token}" else 401)
        self.send_header("Content-Length", "12")
        self.end_headers()
        self.wfile.write(b'{"ok": true}')


class ApiServer(http.server.ThreadingHTTPServer):
    def __init__(self, kubeconfig):
        super().__init__(("127.0.0.1", 0), Handler)
        self.kubeconfig = kubeconfig
        self.connections = set()
        self.together = threading.Barrier(8)
        self.issue("first")

    def issue(self, token):
        self.token = token
        config = {
            "current-context": "a",
            "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "users": [{"name": "a", "user": {"token": token}}],
        }
        self.kubeconfig.write_text(json.dumps(config))

    def drop_connections(self):
        while self.connections:
            self.connections.pop().shutdown(socket.SHUT_RDWR)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ApiServer(tmp_path / "kubeconfig") as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_token_that_expired_while_the_connection_was_idle_is_renewed(server):
    api = Api(str(server.kubeconfig), None)
    api.request("GET", "/version")
    server.drop_connections()
    server.issue("second")
    assert api.request("GET", "/version") == {"ok": True}


def test_a_server_that_has_dropped_many_idle_connections_is_still_reached(server):
    api = Api(str(server.kubeconfig), None)
    with ThreadPoolExecutor(server.together.parties) as pool:
        list(pool.map(lambda _: api.request("GET", "/together"), range(server.together.parties)))
    server.drop_connections()
    assert api.request("GET", "/version") == {"ok": True}
