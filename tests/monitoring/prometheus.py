"""A real Prometheus on the project's own configuration: the one on PATH, or else conda-forge's."""

import shutil

import httpx

from tests.acceptance.processes import ROOT
from tritonq_workers.devstack.conda import conda_prefix
from tritonq_workers.devstack.ports import LOOPBACK, free_port
from tritonq_workers.devstack.process import Process


class Prometheus(Process):
    """`targets` maps the addresses in configs/prometheus.yml to those of the test's servers."""

    def __init__(self, folder, targets):
        self._address, self._folder = f"{LOOPBACK}:{free_port()}", folder
        super().__init__("Prometheus", folder / "prometheus.log")
        text = (ROOT / "configs/prometheus.yml").read_text().replace("15s", "500ms")
        for theirs, ours in targets.items():
            text = text.replace(theirs, ours)
        (folder / "prometheus.yml").write_text(text)
        shutil.copy(ROOT / "configs/alerts.yml", folder)

    def _command(self):
        program = shutil.which("prometheus") or conda_prefix("prometheus", "prometheus") / "bin/prometheus"
        return [
            str(program),
            f"--config.file={self._folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={self._folder / 'series'}",
            f"--web.listen-address={self._address}",
        ], {}

    def _ready(self):
        return "Server is ready" in self._logged()

    def ask(self, path, **parameters):
        answer = httpx.get(f"http://{self._address}/api/v1/{path}", params=parameters, trust_env=False).json()
        assert answer["status"] == "success", answer
        return answer["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.ask("query", query=query)["result"]]

    def rules(self):
        return {rule["name"]: rule for group in self.ask("rules")["groups"] for rule in group["rules"]}

    def alerts(self):
        """Those whose condition holds, whether or not it has held for long enough to fire."""
        return {alert["labels"]["alertname"]: alert for alert in self.ask("alerts")["alerts"]}
