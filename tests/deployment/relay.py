"""A TCP relay in front of a real server, which counts bytes and can fall silent."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, port):
        self._port, self._sockets, self._silenced = port, [], set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.sent = bytearray()
        """All that clients have sent."""

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for each in [self._listener, *self._sockets]:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def fall_silent(self):
        """The open connections stay open and pass nothing more, as when a firewall forgets them."""
        self._silenced = set(self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(("127.0.0.1", self._port))
                except ConnectionError:  # The server is down, and may come back.
                    client.close()
                    continue
                self._sockets += [client, server]
                for ends in ((client, server, self.sent), (server, client, bytearray())):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, record):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                record += data
                if source not in self._silenced:
                    target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)
