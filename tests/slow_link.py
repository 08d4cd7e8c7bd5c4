"""A TCP relay that delays all data by a fixed time in each direction, as distance does."""

import asyncio
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress


@contextmanager
def slow_link(url, round_trip):
    """Gives an address that leads to `url`. The relay is a process of its own, so it shares no GIL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", __name__, str(listener.fileno()), url, str(round_trip / 2)]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as relay:
            try:
                yield f"127.0.0.1:{listener.getsockname()[1]}"
            finally:
                relay.kill()


async def _delay(reader, writer, seconds):
    loop, on_the_way = asyncio.get_running_loop(), asyncio.Queue()

    async def receive():
        with suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                on_the_way.put_nowait((loop.time() + seconds, data))
        on_the_way.put_nowait(None)

    receiving = asyncio.create_task(receive())
    while item := await on_the_way.get():
        if item[0] > loop.time():
            await asyncio.sleep(item[0] - loop.time())
        writer.write(item[1])
        await writer.drain()
    await receiving
    writer.close()


async def _serve(descriptor, url, seconds):
    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*url.split(":"), limit=1 << 20)
        await asyncio.gather(_delay(reader, far_writer, seconds), _delay(far_reader, writer, seconds))

    server = await asyncio.start_server(relay, sock=socket.socket(fileno=descriptor), limit=1 << 20)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), sys.argv[2], float(sys.argv[3])))
