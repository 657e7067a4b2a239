"""Web servers in the test's own process: plain files, and git's HTTP backend behind a token."""

import base64
import hashlib
import http.server
import os
import subprocess
import threading
import urllib.error
import urllib.request

from lab.hosts import CLIENT_ADDRESS


class _Listener(http.server.ThreadingHTTPServer):
    request_queue_size = 128  # uv opens fifty connections at once.


class Server:
    """`answer` gives a request's status, headers and body."""

    def __init__(self, address=CLIENT_ADDRESS, tls=None, port=0):
        def respond(request):
            status, headers, body = self.answer(request)
            request.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                request.send_header(name, str(value))
            request.end_headers()
            if request.command != "HEAD":
                request.wfile.write(body)

        methods = {"do_GET": respond, "do_HEAD": respond, "do_POST": respond, "log_message": lambda *_: None}
        handler = type("Handler", (http.server.BaseHTTPRequestHandler,), methods)
        self._server = _Listener((address, port), handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://{address}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Files(Server):
    def __init__(self, **options):
        self.files = {}
        self.sent = 0
        self.refused = set()
        """Addresses that get an error."""
        self.cut_once_after = None
        super().__init__(**options)

    def answer(self, request):
        if request.client_address[0] in self.refused:
            return 403, {}, b""
        if (body := self.files.get(request.path)) is None:
            return 404, {}, b""
        status, headers = 200, {"ETag": f'"{hashlib.md5(body).hexdigest()}"'}
        if request.headers["If-None-Match"] == headers["ETag"]:
            return 304, headers, b""
        if request.headers["Range"] and request.headers["If-Range"] in (None, headers["ETag"]):
            first, last = request.headers["Range"].removeprefix("bytes=").split("-")
            status, body = 206, body[int(first) : int(last or len(body)) + 1]
        headers["Content-Length"] = len(body)
        if self.cut_once_after and len(body) > self.cut_once_after:
            body, self.cut_once_after = body[: self.cut_once_after], None
        self.sent += len(body)
        return status, headers, body


class GitServer(Server):
    """Serves the repositories in `folder` to whoever has `token`, as GitHub does private ones."""

    def __init__(self, folder, token, **options):
        self.folder, self.token = folder, token
        super().__init__(**options)

    def answer(self, request):
        login = base64.b64decode((request.headers["Authorization"] or "").removeprefix("Basic ")).decode()
        if self.token and login.partition(":")[2] != self.token:
            return 401, {"WWW-Authenticate": 'Basic realm="git"'}, b""
        path, _, query = request.path.partition("?")
        env = {"PATH": os.environ["PATH"], "GIT_PROJECT_ROOT": self.folder, "GIT_HTTP_EXPORT_ALL": "1"}
        env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": request.command}
        for name, header in (("CONTENT_TYPE", "Content-Type"), ("GIT_PROTOCOL", "Git-Protocol")):
            env[name] = request.headers[header] or ""
        given = request.rfile.read(int(request.headers["Content-Length"] or 0))
        output = subprocess.run(["git", "http-backend"], env=env, input=given, capture_output=True).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(headers.pop("Status", "200")[:3]), headers, body


class Proxy(Server):
    """A site's proxy for plain HTTP."""

    def __init__(self):
        self.asked = []
        super().__init__()

    def answer(self, request):
        self.asked.append(request.path)
        try:
            response = urllib.request.urlopen(request.path)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, {"Content-Type": response.headers["Content-Type"] or "*/*"}, response.read()
