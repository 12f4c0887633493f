"""Using the page as a person does, and its server as the page does."""

import http.client
import json
from urllib.parse import urlsplit

from playwright.sync_api import expect

from shunter.api.base import parse
from shunter.api.names import TRAINING_LOOP_MODULE
from shunter.api.runtime import Runtime
from shunter.api.trainjob import TrainJob
from shunter.backends.base import Submission
from shunter.backends.local.backend import LocalBackend
from tests.support.builders import runtime, step, train_job


class Site:
    def __init__(self, address):
        self.address, parts = address, urlsplit(address)
        self.host, self.port = parts.netloc, parts.port
        self.key = parts.fragment.removeprefix("key=")

    def ask(self, path, body=None, **headers):
        headers = {"Authorization": f"Bearer {self.key}"} | headers
        connection = http.client.HTTPConnection(self.host, timeout=30)
        content = None if body is None else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, content, headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response

    def open(self, page, route=None):
        page.goto(self.address)
        expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
        if route:
            page.goto(f"http://{self.host}/#/{route}")


def submit(job, *runtimes):
    backend = LocalBackend()
    backend.submit(Submission(parse(TrainJob, job), [parse(Runtime, r) for r in runtimes]))
    return backend


def run_script(name, script, **trainer):
    return submit(train_job(name, trainer=trainer), runtime(step("node", script, claim=True)))


def run_as_engine(name, script, **trainer):
    """With the loop's module among its words, a script has its settings and its ranks' logs."""
    command = ["sh", "-c", script, TRAINING_LOOP_MODULE]
    node = step("node", claim=True, container={"command": command})
    return submit(train_job(name, trainer=trainer), runtime(node))


def table_rows(page, section):
    """The texts of the cells, by each row's heading."""
    rows = page.get_by_role("region", name=section).locator("tr:has(td)").all()
    cells = (row.locator("th, td").all_text_contents() for row in rows)
    return {name: values for name, *values in cells}


def press(scope, name):
    """By keyboard, so that every test shows that the keyboard will do."""
    scope.get_by_role("button", name=name, exact=True).press("Enter")


def confirm(page, name):
    press(page.get_by_role("dialog"), name)


def reaches(page, phase):
    expect(page.locator(".title .phase")).to_have_text(phase)


def run_again(page, name, old, new):
    press(page, "Run again")
    page.get_by_role("textbox", name="Name").fill(name)
    settings = page.get_by_role("textbox", name="Settings")
    assert old in settings.input_value()
    settings.fill(settings.input_value().replace(old, new))
    confirm(page, "Run")


def drawn(page, series):
    """The pixels that a curve passes through."""
    line = page.locator(f'[data-series="{series}"] polyline').get_attribute("points", timeout=240e3)
    return [tuple(map(float, point.split(","))) for point in line.split()]


def read_curve(page, key):
    """The step and the value that the first chart names once that key is pressed on it."""
    chart = page.locator(".chart").first
    chart.locator("svg").press(key)
    _, step, value, *_ = chart.locator(".legend").inner_text().replace("training", "").split()
    return int(step.replace(",", "")), float(value)
