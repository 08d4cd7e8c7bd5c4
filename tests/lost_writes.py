"""Makes a persistent Redis come back without its last writes, as after a power cut or a failover."""

import os
from contextlib import contextmanager

import redis

from tests.waiting import eventually


@contextmanager
def losing_writes(server):
    """Redis is restarted at the end of the block, with the data that it had at the start."""
    with redis.Redis.from_url(server.url, single_connection_client=True) as raw:
        raw.config_set("auto-aof-rewrite-percentage", 0)
        eventually(lambda: not raw.info("persistence")["aof_rewrite_in_progress"])
        raw.set("flushed", 1, px=1)
        assert raw.execute_command("WAITAOF", 1, 0, 0)[0] == 1
    log = max(server.log.parent.glob("appendonlydir/*.incr.aof"), key=os.path.getmtime)
    size = log.stat().st_size
    yield
    server.kill()
    os.truncate(log, size)
    server.start()
