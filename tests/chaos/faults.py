"""The harm that a chaos run does. Each fault returns once the system is whole again."""

import os
import signal
import threading
import time

import psutil

from tests.lost_writes import losing_writes
from tests.waiting import eventually

_LISTS = ("default", "default:3", "default:6", "default:9")


class Faults:
    def __init__(self, site, redis, triton, workers, chance, lease_seconds):
        self._site, self._redis, self._triton, self._workers = site, redis, triton, workers
        self._chance, self._lease_seconds = chance, lease_seconds
        self._raw, self._triton_lock = site.raw(), threading.Lock()
        self.triton_crashes = 0
        self.submitting = threading.Lock()
        """Held by each submit. A job whose submit Redis has lost is outside the promise."""
        self.by_name = {
            "worker killed": self.kill_worker,
            "worker's child killed": self.kill_child,
            "worker frozen past its lease": self.freeze_worker,
            "worker stopped with SIGTERM": self.stop_worker,
            "Triton killed and restarted": self.restart_triton,
            "Redis killed and restarted": self.restart_redis,
            "Redis restarted without its last second": self.lose_last_second,
            "messages dropped": self.drop_messages,
            "messages duplicated": self.duplicate_messages,
        }

    def kill_worker(self):
        worker = self._busy_worker()
        worker.kill()
        worker.start()

    def kill_child(self):
        self._await_work()
        children = [child for worker in self._workers for child in psutil.Process(worker.pid).children()]
        self._pick(children).kill()

    def freeze_worker(self):
        worker = self._busy_worker()
        os.killpg(worker.pid, signal.SIGSTOP)
        time.sleep(self._lease_seconds + 1)
        os.killpg(worker.pid, signal.SIGCONT)

    def stop_worker(self):
        worker = self._busy_worker()
        worker.stop()
        worker.start()

    def restart_triton(self):
        self._await_work()
        with self._triton_lock:
            self._triton.kill()
            self._triton.start()

    def revive_triton(self):
        """Triton 2.51 sometimes crashes by itself, when a client vanishes in mid-stream."""
        with self._triton_lock:
            if not self._triton.running:
                self.triton_crashes += 1
                self._triton.start()

    def restart_redis(self):
        self._await_work()
        self._redis.kill()
        time.sleep(self._chance.uniform(0, 1))
        self._redis.start()

    def lose_last_second(self):
        self._await_work()
        with self.submitting, losing_writes(self._redis):
            time.sleep(1)

    def drop_messages(self):
        self._with_messages(lambda name, _: self._raw.delete(name))

    def duplicate_messages(self):
        self._with_messages(lambda name, messages: self._raw.rpush(name, *messages, *messages))

    def _with_messages(self, harm):
        """Idle workers take a message at once, so they are held for a moment to catch some."""

        def waiting():
            found = {name: self._raw.lrange(name, 0, -1) for name in names}
            return {name: messages for name, messages in found.items() if messages}

        names = [self._site.key(f"celery:{name}") for name in _LISTS]
        caught = {}
        for _ in range(100):
            for worker in self._workers:
                worker.signal(signal.SIGSTOP)
            time.sleep(0.3)
            for name, messages in (caught := waiting()).items():
                harm(name, messages)
            for worker in self._workers:
                worker.signal(signal.SIGCONT)
            if caught:
                return
            time.sleep(0.2)
        raise AssertionError("no message could be caught")

    def _await_work(self):
        eventually(lambda: self._raw.zcard(self._site.key("leases")), timeout=60, every=0.002)

    def _busy_worker(self):
        self._await_work()
        return self._pick(self._workers)

    def _pick(self, among):
        return among[self._chance.integers(len(among))]
