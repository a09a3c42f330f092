"""Read the facts from plugins' reports that cannot be compared as text.

Each reader takes a path and returns a list. It leaves out times and the failure's own text.
"""

import contextlib
import html
import json
import re
import sqlite3
from xml.etree import ElementTree


def _load(path):
    return json.loads(path.read_bytes())


def allure_result(path):
    result = _load(path)
    # Allure says "broken" for any exception but an AssertionError, which is the failure's own kind.
    status = {"broken": "failed"}.get(result.get("status"), result.get("status"))
    labels = [each for each in result.get("labels", []) if each["name"] in ("feature", "suite")]
    name = result["name"]
    return [
        (name, status, labels),
        *((name, "step", step["name"], step.get("status")) for step in result.get("steps", [])),
        *((name, "attachment", each["name"]) for each in result.get("attachments", [])),
    ]


def allure_container(path):
    container = _load(path)
    fixtures = [*container.get("befores", []), *container.get("afters", [])]
    return [(fixture["name"], fixture.get("status")) for fixture in fixtures]


def benchmark(path):
    return [(each["fullname"], each["stats"]["rounds"]) for each in _load(path)["benchmarks"]]


def cobertura(path):
    return [
        (file.get("filename"), line.get("number"), line.get("hits"), line.get("missing-branches"))
        for file in ElementTree.parse(path).iter("class")
        for line in file.iter("line")
    ]


def ctrf(path):
    results = _load(path)["results"]
    times = ("start", "stop", "duration")
    counts = [item for item in results["summary"].items() if item[0] not in times]
    return counts + [(test["name"], test["status"], test.get("tags")) for test in results["tests"]]


def cucumber(path):
    return [
        (scenario["name"], step["name"], step["result"]["status"])
        for feature in _load(path)
        for scenario in feature["elements"]
        for step in scenario["steps"]
    ]


def html_report(path):
    text = path.read_text()
    data = json.loads(html.unescape(re.findall(r'data-jsonblob="([^"]*)"', text)[0]))
    tests = [
        (name, run["result"], [extra["content"] for extra in run["extras"]])
        for name, runs in data["tests"].items()
        for run in runs
    ]
    counts = re.findall(r'<span class="\w+">(\d+ \w[\w ]*)', text)
    return [*sorted(tests), *counts, *re.findall(r'"run-count">(\d+)', text)]


def json_keys(path):
    return sorted(_load(path))


def json_report(path):
    report = _load(path)
    facts = [report["exitcode"], *sorted(report["summary"].items())]
    facts += [("collected", each["nodeid"]) for each in report.get("collectors", [])]
    for test in report["tests"]:
        phases = [test.get(phase, {}).get("outcome") for phase in ("setup", "call", "teardown")]
        facts.append((test["nodeid"], test["outcome"], phases, test.get("metadata")))
    return facts


def testmon(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return sorted(database.execute("select test_name, failed from test_execution"))
