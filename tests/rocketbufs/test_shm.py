"""What shared memory leaves behind, and whom it admits."""

import os
import re
from pathlib import Path

import pytest

import rocketbufs as rb
from tests.support.children import pause, say
from tests.support.links import BID, SIZE, Net, expect_chunks, take, write_chunks
from tests.support.proxy import endpoint
from tests.support.resources import readings
from tests.support.waiting import WAIT

pytestmark = pytest.mark.shm_only

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start another user's process")


def files_in_use(pid):
    """The paths of all that the process has open or maps shared, past its standard streams."""
    maps = [line.split(maxsplit=5) for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    descriptors = [path for path in Path(f"/proc/{pid}/fd").iterdir() if int(path.name) > 2]
    opened = readings(os.readlink, descriptors).values()
    names = {*opened, *(row[5] for row in maps if row[1][1::2] == "ws")}
    return {name for name in names if name.startswith("/")}


def socket_names(port):
    return re.findall(rf"\S*rocketbufs\S*{port}$", Path("/proc/net/unix").read_text(), re.MULTILINE)


def test_kill_9_leaves_no_file_and_frees_the_address(net, spawn, listen, config, own):
    def serve(listen):
        link, listener = Net(listen).link(), rb.Listener(listen)
        say(listener.address)
        link.out.add_conn(listener.accept())
        link.out.wait_for_subscribers(BID, 2)
        write_chunks(link.out, [1])
        pause()

    child = spawn(serve, listen)
    address = child.hear()
    rin = net.rin(net.connect(address))
    rin.subscribe(BID, SIZE, timeout=WAIT)
    expect_chunks(rin, [1])
    port = endpoint(address)[1]
    # Neither its memory nor its socket ever has a name in a file system.
    assert files_in_use(child.pid) == {"/memfd:rocketbufs (deleted)"}
    assert set(socket_names(port)) == {f"@rocketbufs/{port}"}
    child.kill()
    with pytest.raises(rb.ConnectionLost):
        rin.receive(timeout=WAIT)
    rin.close()
    assert own(rb.Listener(address, config=config)).address == address


def visit_as_nobody(listen, address, allowed):
    # Another user may be unable to read the installation, so everything is imported first.
    with rb.Listener(listen) as listener, rb.Connection(listener.address):
        config = rb.Config(transport="shm", shm={"allow_other_users": allowed})
    os.setuid(NOBODY)
    try:
        with rb.RIn(rb.Connection(address, config=config, timeout=WAIT)) as rin:
            rin.subscribe(BID, SIZE)
            say(take(rin))
    except rb.NotAuthorized as error:
        say(str(error))
    pause()


@as_root
@pytest.mark.parametrize("willing", ["neither", "client", "listener"])
def test_another_user_is_refused_unless_both_sides_allow_it(
    net, spawn, listen, config, make_config, willing
):
    generous = make_config(shm={"allow_other_users": True})
    listener = net.listener(generous if willing == "listener" else config)
    child = spawn(visit_as_nobody, listen, listener.address, willing == "client")
    assert re.search(rf"user 0.*user {NOBODY}.*allow_other_users = true", child.hear())
    with pytest.raises(TimeoutError):
        listener.accept(timeout=0)
    net.connect(listener.address)
    listener.accept(timeout=WAIT).close()


@as_root
def test_another_user_gets_data_when_both_sides_allow_it(net, spawn, listen, make_config):
    listener = net.listener(make_config(shm={"allow_other_users": True}))
    child = spawn(visit_as_nobody, listen, listener.address, True)
    out = net.out(listener.accept(timeout=WAIT))
    out.create_buffer(BID, SIZE)
    out.wait_for_subscribers(BID, timeout=WAIT)
    out.write(BID, b"shared")
    assert child.hear() == (BID, b"shared")
