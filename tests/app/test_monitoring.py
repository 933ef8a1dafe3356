"""The alert rules and the dashboard that are shipped."""

import json
import re
import socket

from harness.metrics import fetch, promtool, reserved_port
from harness.server import ROOT

ALERTS = ROOT / "configs/monitoring/alerts.yml"
ALERT_TESTS = ROOT / "tests/data/alerts-test.yml"
DASHBOARD = json.loads((ROOT / "configs/monitoring/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
SELECTOR = re.compile(r"\b(ferrule_\w+)(?:\{([^}]*)\})?")


def test_each_alert_fires_when_it_should_and_not_when_it_nearly_should():
    promtool("check", "rules", "--lint-fatal", ALERTS)
    promtool("test", "rules", ALERT_TESTS)
    tested = re.findall(r'alertname="(\w+)"', ALERT_TESTS.read_text())
    assert tested == re.findall(r"alert: (\w+)", ALERTS.read_text())


def test_the_dashboards_queries_are_valid(workdir):
    queries = [target["expr"].replace("$__rate_interval", "1m") for target in TARGETS]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (workdir / "rules.yml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", workdir / "rules.yml")


def series_of_a_server_with_everything(serve, workdir):
    (workdir / "img").write_bytes(bytes(4096))
    with reserved_port() as port, socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        remote = f"--disk=r=nvme+tcp://127.0.0.1:{nobody.getsockname()[1]}/nqn.2014-08.a:b"
        server = serve(f"--metrics=127.0.0.1:{port}", "--disk=a=img", remote)
        server.rpc("ferrule_pool_create", name="p", source="ram:16M")
        limits = {"ios_per_sec": 5, "burst_ios_per_sec": 9, "bytes_per_sec": 5000}
        server.rpc("ferrule_qos_group_set", group="g", **limits)
        server.rpc("bdev_set_qos_limit", name="a", group="g", **limits)
        page = fetch(port)[1]
    promtool("check", "metrics", text=page)
    assert 'ferrule_bdev_limit{bdev="a",limit="ios_per_sec"} 5\n' in page
    assert 'ferrule_group_burst_left_seconds{group="g"} 60\n' in page
    lines = [line for line in page.splitlines() if not line.startswith("#")]
    return [(SELECTOR.match(line)[1], dict(re.findall(r'(\w+)="([^"]*)"', line))) for line in lines]


def test_every_metric_and_label_that_they_name_is_on_a_live_page(serve, workdir):
    series = series_of_a_server_with_everything(serve, workdir)

    def labels_of(name, matchers):
        wanted = re.findall(r'(\w+)=~?"([^"$]*)"', matchers)
        found = [
            labels
            for other, labels in series
            if other == name
            and all(re.fullmatch(value, labels.get(key, "")) for key, value in wanted)
        ]
        assert found, f"nothing matches {name}{{{matchers}}}"
        return set().union(*found)

    uses = [(target["expr"], target["legendFormat"]) for target in TARGETS]
    uses += [
        (one["query"], "") for one in DASHBOARD["templating"]["list"] if one["type"] == "query"
    ]
    uses += re.findall(r"expr: (.*?)summary: ([^\n]*)", ALERTS.read_text(), re.DOTALL)
    assert len(uses) > len(TARGETS) + 10
    for query, words in uses:
        known = {"instance"}.union(*(labels_of(*found) for found in SELECTOR.findall(query)))
        named = re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", words)
        for listed in re.findall(r"\b(?:by|on|without|ignoring|group_left) \(([^)]*)\)", query):
            named += listed.split(", ")
        assert set(named) <= known, query
