"""The socket beside a store file."""

import os
import socket
import stat
import struct
import tempfile
from pathlib import Path

import pytest

from loopl_actors import Agent, NoDaemonError
from loopl_actors.storage.sqlite.channel import ACL, LENGTH
from tests.soak.kit import until


def socket_of(store):
    return Path(f"{store}-socket")


def test_those_may_connect_who_may_write_the_store(store, start):
    agent = start(store=store)
    for of_store, of_socket in (0o600, 0o600), (0o664, 0o660), (0o642, 0o600):
        store.chmod(of_store)
        until(lambda mode=of_socket: stat.S_IMODE(socket_of(store).stat().st_mode) == mode)
    agent.shutdown()
    assert not socket_of(store).exists()


def test_an_access_control_list_lets_in_its_users_and_not_the_group(store, start):
    """With a list, the group's bits say only how much its entries may grant."""
    start(store=store)
    owner, named, group, mask, others = (1, 6, -1), (2, 6, 7), (4, 0, -1), (16, 6, -1), (32, 0, -1)
    entries = (struct.pack("<HHi", *each) for each in (owner, named, group, mask, others))
    try:
        os.setxattr(store, ACL, acl := struct.pack("<I", 2) + b"".join(entries))
    except (AttributeError, OSError):
        pytest.skip("this file system has no access control lists of Linux's kind")
    until(lambda: stat.S_IMODE(socket_of(store).stat().st_mode) == 0o660)
    assert os.getxattr(socket_of(store), ACL) == acl
    os.removexattr(store, ACL)
    until(lambda: ACL not in os.listxattr(socket_of(store)))


@pytest.mark.parametrize("long_tmpdir", [False, True])
def test_a_path_of_any_length_and_a_link_to_it_work(
    tmp_path, start, connect, monkeypatch, long_tmpdir
):
    (folder := tmp_path / ("f" * 200)).mkdir()
    if long_tmpdir:
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
    start(store=(store := folder / f"{'é' * 100}.db"))
    (link := tmp_path / "link.db").symlink_to(store)
    assert connect(store)("one").text == "one" and connect(link)("two").text == "two"


def test_a_deleted_socket_is_made_again(store, start, connect):
    start(store=store)
    socket_of(store).unlink()
    until(socket_of(store).exists)
    assert connect(store)("hello").text == "hello"


def test_a_daemon_that_cannot_listen_still_runs(store, start, caplog):
    socket_of(store).mkdir()
    with start(store=store) as agent:
        assert agent("hello").text == "hello" and "cannot_listen" in caplog.text
        with pytest.raises(NoDaemonError, match="folder that can hold a socket"):
            Agent.connect(store)
    with pytest.raises(NoDaemonError, match="no daemon runs"):
        Agent.connect(store)
    assert not list(store.parent.glob(".*"))


@pytest.mark.parametrize("sent", [b"GET / HTTP/1.1\r\n\r\n", LENGTH.pack(3) + b"[[[", b"\0"])
def test_another_programs_bytes_do_no_harm(store, start, connect, monkeypatch, sent):
    start(store=store)
    monkeypatch.chdir(store.parent)
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.connect(socket_of(store).name)
        stranger.sendall(sent)
        assert connect(store)("hello").text == "hello"


@pytest.mark.parametrize("fault", [SystemExit, MemoryError])
def test_a_fault_in_the_channels_thread_is_an_error_and_no_hang(store, start, monkeypatch, fault):
    def connect(*_):
        raise fault

    start(store=store)
    monkeypatch.setattr(socket.socket, "connect", connect)
    with pytest.raises(NoDaemonError, match=fault.__name__):
        Agent.connect(store)
