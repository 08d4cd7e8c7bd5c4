"""A webhook receiver on a free loopback port."""

import base64
import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "whsec_" + base64.b64encode(b"a key that only the tests use...").decode()


@dataclass
class Post:
    path: str
    headers: dict
    body: bytes

    @property
    def status(self):
        return json.loads(self.body)["data"]


class Receiver(ThreadingHTTPServer):
    """Gives its `answers` in turn, and the last for ever: a status, or a function of the handler."""

    request_queue_size = 256

    def __init__(self, *answers, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.answers, self.posts, self.connections = list(answers or [204]), [], 0
        self.released = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def verify_request(self, *_):
        self.connections += 1
        return True


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        answers = self.server.answers
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        self.server.posts.append(Post(self.path, dict(self.headers), body))
        with suppress(OSError):
            answer(self) if callable(answer) else self.reply(answer)

    def reply(self, status, headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def stall(handler):
    handler.server.released.wait()
    handler.reply(204)
