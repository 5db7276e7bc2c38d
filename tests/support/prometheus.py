"""`ebbtide metrics`, and Prometheus's own programs as its judges."""

import contextlib
import http.client
import json
import os
import re
import shutil
import subprocess
import urllib.parse

from support import ROOT
from support.needs import lacks_a_tool
from support.processes import TIMEOUT_S, environment, eventually

_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


def tool(name):
    """scripts/setup puts it beside the linters."""
    path = os.pathsep.join([str(ROOT / ".venv/bin"), os.environ["PATH"]])
    return shutil.which(name, path=path) or lacks_a_tool(f"no {name}")


class Metrics:
    """The series of one text. Label values stay escaped."""

    def __init__(self, text):
        self.text, self.series = text, []
        for line in text.splitlines():
            if not line.startswith("#"):
                name, labels, value = re.fullmatch(r"ebbtide_(\w+)(.*) (\S+)", line).groups()
                self.series.append((name, dict(_LABEL.findall(labels)), float(value)))

    def find(self, metric=None, **labels):
        wanted = {name: str(value) for name, value in labels.items()}.items()
        return [it for it in self.series if metric in (None, it[0]) and wanted <= it[1].items()]

    def total(self, metric, **labels):
        """The sum of the series that have these labels, or None if there are none."""
        values = [value for _, _, value in self.find(metric, **labels)]
        return sum(values) if values else None


class Server:
    """A server on a port of loopback that it has chosen itself, and names in its log."""

    def __init__(self, log, announcement):
        self.log = log
        self.port = int(eventually(lambda: re.search(announcement, log.read_text()))[1])

    def request(self, path, method="GET"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)
        with contextlib.closing(connection):
            connection.request(method, path)
            response = connection.getresponse()
            return response.status, response.read().decode()


@contextlib.contextmanager
def _started(command, env, log):
    with open(log, "w") as errors:
        process = subprocess.Popen(command, env=environment(env), stderr=errors)
    with process:
        try:
            yield
        finally:
            process.kill()


class Exporter(Server):
    def scrape(self):
        status, text = self.request("/metrics")
        assert status == 200, text
        return Metrics(text)


@contextlib.contextmanager
def exporter(command, env, folder):
    log = folder / "exporter.log"
    with _started([command, "metrics", "--listen", "0"], env, log):
        yield Exporter(log, r"serving http://127\.0\.0\.1:(\d+)/metrics")


class Prometheus(Server):
    def query(self, expression):
        """Each result's labels and value."""
        status, text = self.request(f"/api/v1/query?query={urllib.parse.quote(expression)}")
        assert status == 200, text
        return [(it["metric"], float(it["value"][1])) for it in json.loads(text)["data"]["result"]]


@contextlib.contextmanager
def prometheus(target, folder):
    job = {"job_name": "ebbtide", "static_configs": [{"targets": [f"127.0.0.1:{target.port}"]}]}
    config, log = folder / "prometheus.yml", folder / "prometheus.log"
    config.write_text(json.dumps({"global": {"scrape_interval": "2s"}, "scrape_configs": [job]}))
    command = [tool("prometheus"), f"--config.file={config}", f"--storage.tsdb.path={folder}/data"]
    with _started([*command, "--web.listen-address=127.0.0.1:0"], {}, log):
        server = Prometheus(log, r'"Listening on".* address=127\.0\.0\.1:(\d+)')
        eventually(lambda: "ready to receive web requests" in log.read_text())
        yield server
