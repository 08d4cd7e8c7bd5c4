"""Ways to set a real Redis up."""

import re
from pathlib import Path
from urllib.parse import quote

import redis

from tests.waiting import eventually
from tritonq_workers.devstack.ports import free_port
from tritonq_workers.devstack.redis import RedisServer

ROOT = Path(__file__).parents[2]
PASSWORD = "hunter2@:/?#;%41,&+=é"
IN_URL = quote(PASSWORD, safe="")


def documented_rights(namespace, database):
    """The rules of the ACL user in the manual."""
    rule = re.search(
        r"^ACL SETUSER tritonq on >PASSWORD (.*?)```", (ROOT / "docs/redis.md").read_text(), re.M | re.S
    )
    return rule[1].replace("tritonq:", f"{namespace}:").replace("/0.", f"/{database}.").split()


def tls_directives(pems, port):
    files = {"tls-cert-file": pems.server_cert, "tls-key-file": pems.server_key, "tls-ca-cert-file": pems.ca}
    return ["--tls-port", port, *(word for name, path in files.items() for word in (f"--{name}", path))]


def tls_query(pems):
    return f"ssl_ca_certs={pems.ca}&ssl_certfile={pems.cert}&ssl_keyfile={pems.key}"


class Replicated:
    """A primary, its replica and three Sentinels, all behind passwords and mutual TLS."""

    def __init__(self, site, pems):
        self._site, self._pems = site, pems
        self.primary = self._server("--requirepass", PASSWORD)
        self.replica = self._server("--requirepass", PASSWORD, "--replicaof", "127.0.0.1", self.primary.port)
        site.start(self.primary, self.replica)
        self.await_replica(self.primary)
        self.sentinels = site.start(*(self._sentinel() for _ in range(3)))
        for sentinel in self.sentinels:
            eventually(lambda each=sentinel: self._knows_all(each))
        hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
        site.redis_url = (
            f"rediss+sentinel://:{IN_URL}@{hosts}/jobs/2?sentinel_password=hunter3&{tls_query(pems)}"
        )

    def link(self, server):
        password = PASSWORD if server in (self.primary, self.replica) else "hunter3"
        files = {
            "ssl_ca_certs": self._pems.ca,
            "ssl_certfile": self._pems.cert,
            "ssl_keyfile": self._pems.key,
        }
        return redis.Redis("127.0.0.1", server.port, password=password, ssl=True, protocol=2, **files)

    def await_replica(self, primary):
        with self.link(primary) as link:
            eventually(lambda: link.set("marker", 1) and link.wait(1, 100))

    def named_primary(self):
        with self.link(self.sentinels[-1]) as link:
            return link.sentinel_master("jobs")["port"]

    def _server(self, *args):
        port, quick = free_port(), ["--repl-diskless-sync-delay", 0, "--masterauth", PASSWORD]
        return RedisServer(self._site.folder / str(port), port=port, args=[*args, *quick, *self._tls(port)])

    def _sentinel(self):
        port = free_port()
        file = self._site.folder / f"sentinel-{port}.conf"
        file.write_text(
            f"requirepass hunter3\nsentinel monitor jobs 127.0.0.1 {self.primary.port} 2\n"
            f'sentinel auth-pass jobs "{PASSWORD}"\n'
            "sentinel down-after-milliseconds jobs 2000\nsentinel failover-timeout jobs 4000\n"
        )
        return RedisServer(self._site.folder, port=port, args=[file, "--sentinel", *self._tls(port)])

    def _tls(self, port):
        return ["--port", 0, "--tls-replication", "yes", *tls_directives(self._pems, port)]

    def _knows_all(self, sentinel):
        with self.link(sentinel) as link:
            replicas = [each["master-link-status"] for each in link.sentinel_slaves("jobs")]
            return replicas == ["ok"] and link.sentinel_master("jobs")["num-other-sentinels"] == 2
