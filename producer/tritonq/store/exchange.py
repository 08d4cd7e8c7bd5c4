"""Writes commands to one Redis connection, and reads their replies."""

import copy
import socket
import ssl
import sys
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, BinaryIO

import hiredis
from redis import exceptions

Command = Sequence[str | bytes | int | list[memoryview]]
"""A large value may come last as a list of buffers, which are sent without being copied."""

_SENT_AT_ONCE = 64 * 1024
_MOST_BUFFERS = 1024  # IOV_MAX on Linux and macOS, the most that one `sendmsg` takes.
_CUT_OFF = "the connection closed before the end of the reply"


def exchange(link: Any, commands: Sequence[Command]) -> list[Any]:
    """Returns the replies. However long that takes, it times out only when no bytes move."""
    buffers = packed(commands)
    if len(buffers) == 1 and len(buffers[0]) <= _SENT_AT_ONCE:
        link.send_packed_command(buffers, check_health=False)
        replies = [link.read_response() for _ in commands]
    else:
        replies = _exchange_large(link, buffers, len(commands))
    for command, reply in zip(commands, replies, strict=True):
        for each in reply if command[0] == "EXEC" else ():
            if isinstance(each, exceptions.RedisError):
                raise copy.copy(each)  # This frame holds the original, and a cycle would keep the buffers.
    return replies


def fetch_large(link: Any, commands: Sequence[Command]) -> list[Any]:
    """Like `exchange`, for one read of large values. It avoids the two copies that hiredis makes of each."""
    link.send_packed_command(packed(commands), check_health=False)
    try:
        with link._sock.makefile("rb") as stream:  # noqa: SLF001
            return [_read_values(stream)]
    except _ErrorReply:
        return exchange(link, commands)  # redis-py knows which exception each error is.
    except OSError as error:
        raise exceptions.ConnectionError(f"Error while reading from the socket: {error}") from None


class _ErrorReply(Exception):
    """Redis has answered with an error."""


def _read_values(stream: BinaryIO) -> Any:
    """Reads a reply that is a string, nil, or an array of those."""
    line = stream.readline()
    if not line.endswith(b"\r\n"):
        raise ConnectionResetError(_CUT_OFF)
    if line.startswith(b"-"):
        raise _ErrorReply
    if line.startswith(b"*"):
        return [_read_values(stream) for _ in range(int(line[1:]))]
    if (size := int(line[1:])) < 0:
        return None
    value = stream.read(size)
    if stream.read(2) != b"\r\n":
        raise ConnectionResetError(_CUT_OFF)
    return value


def packed(commands: Sequence[Any]) -> list[Any]:
    buffers: list[Any] = [b""]
    for command in commands:
        # hiredis crashes the process if a signal handler raises while it formats a number, so it gets none.
        words: Any = [b"%d" % word if type(word) is int else word for word in command]
        if isinstance(parts := words[-1], list):
            words[-1] = b""
            up_to_length = hiredis.pack_command(tuple(words)).removesuffix(b"0\r\n\r\n")
            buffers[-1] += b"%b%d\r\n" % (up_to_length, sum(map(len, parts)))
            buffers += [*parts, b"\r\n"]
        else:
            buffers[-1] += hiredis.pack_command(tuple(words))
    return buffers


def _exchange_large(link: Any, buffers: Sequence[Any], count: int) -> list[Any]:
    """Writes to the socket itself, because redis-py's `sendall` has one timeout for a whole buffer."""
    link.connect()
    sock: socket.socket = link._sock  # noqa: SLF001
    unsent = deque(memoryview(each) for each in buffers)
    replies: list[Any] = []

    def read_replies() -> None:
        while len(replies) < count:
            replies.append(link.read_response(disconnect_on_error=False))

    try:
        while unsent:
            _while_bytes_leave(sock, lambda: send_some(sock, unsent))
        _while_bytes_leave(sock, read_replies)
    except OSError as error:
        raise exceptions.ConnectionError(f"Error while writing to the socket: {error}") from None
    return replies


def send_some(sock: socket.socket, unsent: deque[memoryview]) -> None:
    """Sends what one system call takes, and removes that from `unsent`."""
    # TLS, Windows and eventlet have no `sendmsg` that works.
    if hasattr(type(sock), "sendmsg") and not isinstance(sock, ssl.SSLSocket):
        sent = sock.sendmsg(list(islice(unsent, _MOST_BUFFERS)))  # gevent reads the list again after a wait.
    else:
        sent = sock.send(unsent[0])
    while unsent and sent >= len(unsent[0]):
        sent -= len(unsent.popleft())
    if sent:
        unsent[0] = unsent[0][sent:]


def _while_bytes_leave(sock: socket.socket, wait: Callable[[], None]) -> None:
    """Calls `wait` again after a timeout in which the kernel sent some of the megabytes that it buffers."""
    while True:
        before = _bytes_in_send_queue(sock)
        try:
            return wait()
        except (TimeoutError, exceptions.TimeoutError):
            if _bytes_in_send_queue(sock) == before:
                raise


if sys.platform == "linux":
    import fcntl
    import termios

    def _bytes_in_send_queue(sock: socket.socket) -> int:
        try:
            return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        except OSError:  # Some sandboxes lack this request.
            return 0

else:

    def _bytes_in_send_queue(sock: socket.socket) -> int:
        return 0
