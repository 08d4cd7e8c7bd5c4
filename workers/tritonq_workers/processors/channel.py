"""Messages between a worker and its own child process. Arrays go from their buffers, outside the pickle."""

import pickle
import socket
import struct
from typing import Any

import numpy as np

_SIZE = struct.Struct("<Q")


def send(peer: socket.socket, message: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    parts = [memoryview(pickled), *(each.raw() for each in buffers)]
    peer.sendall(b"".join(map(_SIZE.pack, [len(parts), *map(len, parts)])))
    for part in filter(len, parts):
        peer.sendall(part)


def receive(peer: socket.socket) -> Any:
    """Raises `EOFError` if the other process has closed its end."""
    (count,) = _SIZE.unpack(_read(peer, _SIZE.size))
    pickled, *buffers = [_read(peer, size) for (size,) in _SIZE.iter_unpack(_read(peer, count * _SIZE.size))]
    return pickle.loads(pickled, buffers=buffers)


def _read(peer: socket.socket, size: int) -> memoryview:
    whole = rest = np.empty(size, np.uint8).data
    while len(rest):
        if not (count := peer.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]
    return whole
