"""The metrics, and the shipped Prometheus and Grafana files against a real Prometheus."""

import contextlib
import json
import math
import re
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import shmd
from tests.deploy.systemd import REPOSITORY, run
from tests.harness.needs import need_program
from tests.harness.waiting import wait_for

PROMETHEUS, GRAFANA = REPOSITORY / "deploy/prometheus", REPOSITORY / "deploy/grafana"
DASHBOARD = json.loads((GRAFANA / "shmd.json").read_text())
ALERTS = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"][0]["rules"]
GOLDEN = Path(__file__).with_name("golden-scrape.txt")
# What differs from one run to the next.
UNSTEADY = ("shmd_rpc_duration_seconds", "shmd_longest_kept_seconds")


@pytest.fixture
def busy(gpus):
    """A daemon that has seen a little of everything."""
    daemon = gpus.start_daemon(config='[pools.cpu]\ncapacity = "8MiB"\nquota = "75%"')
    for _ in range(3):
        gpus.rank().hold("secret-shared", 1 << 20, "uint8")
    gpus.rank().hold("secret-kept", 2 << 20, "uint8", keep="forever").exit()
    gpus.rank().hold("secret-crashed", 4096, "uint8").kill()
    gpus.rank().hold("secret-gpu", 4, device="cuda:0")
    with pytest.raises(shmd.OutOfMemory):
        gpus.rank().hold("secret-large", 1 << 30)
    gpus.rank().start(lambda me: me.client.attach("secret-late"))
    daemon.wait_for_waiters(1)
    wait_for(lambda: daemon.metric("shmd_freed_bytes_total", reason="crash"))
    return daemon


def steady_form(scrape):
    lines = []
    for family in text_string_to_metric_families(scrape):
        if family.name.startswith("shmd_"):
            lines.append(f"# {family.name} {family.type}")
            for name, labels, value, *_ in family.samples:
                if "le" not in labels and not name.endswith("_sum"):
                    labels |= {key: "*" for key in ("user", "version") if key in labels}
                    shown = ",".join(f"{key}={text}" for key, text in labels.items())
                    lines.append(
                        f"{name}{{{shown}}} {'*' if family.name in UNSTEADY else int(value)}"
                    )
    return re.sub(r"(GPU-\w)[\w-]+", r"\1", "\n".join(lines) + "\n")


@pytest.mark.cuda
@pytest.mark.stand_in
def test_a_scrape_is_the_golden_one(busy, tmp_path):
    # NVML's figures are left out when they are late.
    scrape = wait_for(lambda: "shmd_gpu_contexts{" in (text := busy.scrape()) and text)
    assert "secret" not in scrape
    lint = [need_program("promtool"), "check", "metrics"]
    subprocess.run(lint, input=scrape, text=True, check=True, timeout=60)
    found = tmp_path / GOLDEN.name
    found.write_text(steady_form(scrape))
    assert found.read_text() == GOLDEN.read_text(), f"if that is intended, copy {found}"


def test_the_manual_lists_every_metric_and_alert():
    manual = (REPOSITORY / "docs/monitoring.md").read_text()
    metrics = re.findall(r"^# (\w+)", GOLDEN.read_text(), re.MULTILINE)
    names = [*metrics, *(rule["alert"] for rule in ALERTS)]
    assert [name for name in names if not re.search(f"`{name}(_total)?`", manual)] == []


def test_promtool_passes_the_configuration_and_a_case_for_each_alert():
    promtool = need_program("promtool")
    run(promtool, "check", "config", PROMETHEUS / "prometheus.yml")
    run(promtool, "test", "rules", PROMETHEUS / "alerts.test.yml")
    cases = yaml.safe_load((PROMETHEUS / "alerts.test.yml").read_text())["tests"]
    fired = {t["alertname"] for case in cases for t in case["alert_rule_test"] if t["exp_alerts"]}
    assert fired == {rule["alert"] for rule in ALERTS if rule["annotations"]["action"]}


def test_the_dashboard_is_current_and_provisioned():
    if sys.version_info < (3, 11):
        pytest.skip("Grafana's SDK needs Python 3.11")
    generated = run(sys.executable, REPOSITORY / "scripts/generate-dashboard.py").stdout
    assert json.loads(generated) == DASHBOARD
    [source] = yaml.safe_load((GRAFANA / "provisioning/datasources/shmd.yml").read_text())[
        "datasources"
    ]
    variables = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
    assert list(variables) == ["datasource", "node", "pool"]
    assert variables["datasource"]["query"] == source["type"]


@contextlib.contextmanager
def prometheus(folder, target):
    """With the shipped files. Yields a function that calls its API."""
    settings = (PROMETHEUS / "prometheus.yml").read_text().replace("127.0.0.1:9847", target)
    settings = settings.replace("15s", "250ms").replace("alerts.yml", f"{PROMETHEUS}/alerts.yml")
    (folder / "prometheus.yml").write_text(settings)
    command = [need_program("prometheus"), "--web.listen-address=127.0.0.1:0"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command += ["--scrape.discovery-reload-interval=100ms"]
    log = folder / "log"
    with open(log, "w") as file, subprocess.Popen(command, cwd=folder, stderr=file) as process:
        try:
            wait_for(lambda: "ready to receive" in log.read_text() or process.poll(), timeout=60)
            assert process.poll() is None, log.read_text()
            address = re.search(r'Listening on" address=(\S+)', log.read_text())[1]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def ask(path, **parameters):
                url = f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
                with opener.open(url, timeout=20) as reply:
                    return json.load(reply)["data"]

            yield ask
        finally:
            process.kill()


@pytest.mark.cuda
@pytest.mark.stand_in
def test_every_panel_and_alert_finds_data_in_a_real_prometheus(busy, rank, tmp_path):
    target, caller = urllib.parse.urlsplit(busy.metrics_url).netloc, rank(busy)

    def filled(query, node=".+", pool=".+"):
        return query.replace("$node", node).replace("$pool", pool).replace("$__rate_interval", "1m")

    with prometheus(tmp_path, target) as ask:

        def values(query, **variables):
            found = ask("query", query=filled(query, **variables))["result"]
            return [v for v in (float(series["value"][1]) for series in found) if math.isfinite(v)]

        def wait_for_values(query, **variables):
            """A scrape that outlasts the short interval leaves no series until the next."""
            return wait_for(lambda: values(query, **variables), query)

        def has_rates():
            caller.run(lambda me: len(me.client.acquire("again", 1)))
            return any(values('rate(shmd_acquires_total{result="created"}[1m])'))

        wait_for(has_rates, timeout=60)
        panels = {p["title"]: p["targets"] for p in DASHBOARD["panels"] if p["type"] != "row"}
        for title, targets in panels.items():
            for query in (target["expr"] for target in targets):
                assert wait_for_values(query) and wait_for_values(query, node=target)
                assert not values(query, node="elsewhere"), (title, query)
        assert wait_for_values(panels["Memory saved"][0]["expr"], pool="cpu") == [2 << 20]
        assert wait_for_values(panels["Use against quota"][0]["expr"])[0] == pytest.approx(
            0.5, 0.01
        )

        for variable in DASHBOARD["templating"]["list"][1:]:
            selector, label = re.fullmatch(
                r"label_values\((.*), (\w+)\)", variable["query"]
            ).groups()
            choices = ask(f"label/{label}/values", **{"match[]": filled(selector)})
            assert {"node": target, "pool": "cpu"}[variable["name"]] in choices

        # promtool's cases invent their series, so they would pass with a misspelled metric.
        for rule in ALERTS:
            for selector in re.findall(r"\b(?:up|shmd_\w+|process_\w+)(?:{.*?})?", rule["expr"]):
                wait_for_values(selector)
        busy.stop()
        wait_for(lambda: "ShmdDown" in [a["labels"]["alertname"] for a in ask("alerts")["alerts"]])
