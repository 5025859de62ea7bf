"""The dashboard as a user starts it, and plain HTTP to it."""

import http.client
import json
import os
import signal
from urllib.parse import urlencode, urlsplit

from .waiting import wait_until


class Client:
    def __init__(self, url):
        self.url = url
        self.port, self.prefix = urlsplit(url).port, urlsplit(url).path
        self.origin = f"http://127.0.0.1:{self.port}"

    def send(self, path, method="GET", body=None, **headers):
        """`path` goes out as it is written. The response has its `body`."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        response.body = response.read()
        connection.close()
        return response

    def ask(self, view, **values):
        return self.send(f"{self.prefix}api/{view}?{urlencode(values)}")

    def get(self, view, **values):
        response = self.ask(view, **values)
        assert response.status == 200, response.body
        return json.loads(response.body, parse_constant=_refuse)

    def until(self, condition, view, **values):
        seen = {}

        def met():
            seen.update(self.get(view, **values))
            return condition(seen) and seen

        return wait_until(met, lambda: f"a change in {seen}")

    def post(self, action, **values):
        return self.send(f"{self.prefix}api/{action}", "POST", json.dumps(values), Origin=self.origin)


def _refuse(constant):
    raise AssertionError(f"a browser cannot read {constant}")


class Served(Client):
    """`fabfleet dashboard`, running."""

    def __init__(self, fleet, *flags, **how):
        self.running = fleet.start("dashboard", *flags, **how)
        self.running.wait_for_text("Serving until")
        super().__init__(self.running.text.split()[0])

    def close(self):
        if self.running.process.poll() is None:
            os.kill(self.running.process.pid, signal.SIGINT)
        done = self.running.finish(130)
        assert "Traceback" not in done.text, done.text
