"""A reverse proxy in front of a real Triton, which records requests and can answer with pages of its own."""

import http.client
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

HTML = b"<html><body><h1>Something is wrong</h1></body></html>"


class Seen(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def is_inference(self):
        return self.path.endswith("/infer") and "/versions/" in self.path


class Page(NamedTuple):
    status: int
    body: bytes = HTML
    headers: tuple = ()


class Ingress(ThreadingHTTPServer):
    """`rule` gets each request, and returns a `Page`, or None to pass the request on."""

    request_queue_size = 256

    def __init__(self, port, prefix="", tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.prefix, self.port = port, prefix, self.server_address[1]
        self.url = f"{'https' if tls else 'http'}://localhost:{self.port}{prefix}"
        self.rule, self.seen, self.server_names = lambda request: None, [], set()
        if tls:
            tls.sni_callback = lambda link, name, context: self.server_names.add(name)
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up and fail their handshakes on purpose."""

    def inferences(self):
        return [request for request in self.seen if request.is_inference]


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = Seen(self.path, {name.lower(): value for name, value in self.headers.items()}, body)
        self.server.seen.append(request)
        page = self.server.rule(request) or self.pass_on(request)
        self.send_response_only(page.status)
        for name, value in (*page.headers, ("Content-Length", len(page.body))):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(page.body)

    do_GET = do_POST = answer

    def pass_on(self, request):
        if not request.path.startswith(f"{self.server.prefix}/"):
            return Page(404)
        try:
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as triton:
                path = request.path.removeprefix(self.server.prefix)
                triton.request(self.command, path, request.body, request.headers)
                response = triton.getresponse()
                headers = [each for each in response.getheaders() if each[0].lower() != "content-length"]
                return Page(response.status, response.read(), tuple(headers))
        except (OSError, http.client.HTTPException):
            return Page(502)
