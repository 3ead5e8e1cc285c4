"""Every URL here leads to a listener of the test's own."""

import pytest

from examples.context_broker.allow_list import AllowList, place
from examples.context_broker.ngsi.errors import BadRequest
from tests.examples.context_broker.support import Client, Receiver, Server, terms
from tests.support.waiting import until


@pytest.fixture
def outsider(own):
    return own(Receiver())


def failure(ngsi, subscription):
    return until(lambda: ngsi.get(subscription)["notification"].get("lastFailureReason"))


def test_a_host_is_allowed_as_written_and_with_its_port():
    allowed = AllowList(map(place, ["LocalHost", "[::1]:443"]))
    assert allowed.checked("HTTP://localhost:9/a@b?c=@d").port == 9
    assert allowed.checked("https://[0:0::1]/").port == 443
    for url in (
        "http://[::1]/",
        "http://a.localhost/",
        "http://127.0.0.1/",
        "http://localhost:99999",
    ):
        with pytest.raises(BadRequest):
            allowed.checked(url)
    with pytest.raises(BadRequest, match="--allow localhost:80"):
        AllowList([]).checked("http://localhost")


def test_no_trick_reaches_a_host_that_is_not_allowed(tmp_path, own, receiver, outsider):
    proxies = dict.fromkeys(("http_proxy", "HTTP_PROXY", "all_proxy"), f"http://{outsider.place}")
    env = proxies | {"no_proxy": "", "NO_PROXY": ""}
    ngsi = Client(own(Server(f"--data-dir={tmp_path}", f"--allow={receiver.place}", env=env)))
    good, bad = receiver.place, outsider.place
    path = ngsi.subscribe(receiver.url)
    for url in (
        outsider.url,
        f"http://{good}@{bad}/",
        f"http://{bad}@{good}/",
        f"http://{bad}\\@{good}/",
        f"http://{bad}#@{good}/",
        f"http://{bad}?@{good}/",
        f"http://{good}/\r\nHost: {bad}",
        f"ftp://{good}/",
        f"//{good}/",
    ):
        assert ngsi.request("POST", "/v2/subscriptions", terms(url)).error == (400, "BadRequest")
        assert ngsi.request("PATCH", path, terms(url)).error == (400, "BadRequest")
    receiver.status, receiver.location = 307, outsider.url
    ngsi.put("e")
    assert failure(ngsi, path) == "the receiver answered 307"
    assert outsider.asked.stays_silent()


@pytest.mark.slow
def test_the_list_is_checked_again_at_delivery(tmp_path, own, receiver):
    server = own(Server(f"--data-dir={tmp_path}", f"--allow={receiver.place}"))
    ngsi = Client(server)
    path = ngsi.subscribe(receiver.url)
    allowance = server.command.pop()
    server.kill_and_restart()
    ngsi.put("e")
    assert "may not call" in failure(ngsi, path)
    assert receiver.asked.stays_silent()
    server.command.append(allowance)
    server.kill_and_restart()
    assert receiver.take(1, "id") == ["e"]
