import contextlib
import http.client
import json
import re

import pytest

from loopl_actors import events

pytestmark = pytest.mark.timeout(60)
STALLS = json.dumps([["calculator", {"expression": "until cancelled"}]])


@pytest.fixture
def service(start):
    program = start("web_service.py", "--port", "0")
    program.port = int(re.search(r"http://127\.0\.0\.1:(\d+)", program.expect("Running on"))[1])
    return program


@contextlib.contextmanager
def post(service, body, name="mine", kind="application/json"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", service.port)) as client:
        data = body if isinstance(body, bytes) else json.dumps(body)
        client.request("POST", f"/conversations/{name}", data, {"Content-Type": kind})
        with client.getresponse() as response:
            yield response


def ask(service, text, name="mine"):
    with post(service, {"text": text}, name) as response:
        return [events.decode(line) for line in response]


def test_streams_a_run_and_ends_on_sigterm(service):
    seen = ask(service, json.dumps([["calculator", {"expression": "3 * 17"}]]))
    kinds = [events.Accepted, events.ToolStarted, events.ToolFinished, events.Finished]
    assert [type(event) for event in seen if type(event) in kinds] == kinds
    text = "".join(event.delta for event in seen if isinstance(event, events.Text))
    assert text == seen[-1].result.text == '[["success", "51"]]'
    service.terminate()
    assert service.wait() == 0


def test_a_client_that_leaves_cancels_its_run(service):
    with post(service, {"text": STALLS}) as response:
        assert isinstance(events.decode(response.readline()), events.Accepted)
        service.expect("tool until cancelled")
        assert ask(service, "Meanwhile", name="other")[-1].result.text == "Echo: Meanwhile"
    service.expect("tool cancelled")
    assert ask(service, "Again")[-1].result.text == "Echo: Again"


def test_refuses_bad_requests(service):
    for body in (b"{", b"\xff", [], {}, {"text": 3}):
        with post(service, body) as response:
            assert response.status == 400, body
    with post(service, {"text": "Hi"}, name="%00") as response:
        assert response.status == 400
    with post(service, {"text": "Hi"}, kind="text/plain") as response:
        assert response.status == 415
    assert ask(service, " ")[-1].result.reason == "empty"
