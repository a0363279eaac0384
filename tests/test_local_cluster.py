"""The ports of the test servers. A server binds its port seconds after it is chosen, and Ray exits if it is taken."""

import socket
from pathlib import Path

from tests.support.local_cluster import find_free_ports


def test_free_ports_are_below_the_ephemeral_range():
    first_ephemeral_port, _ = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()
    assert max(find_free_ports(100)) < int(first_ephemeral_port)


def test_free_ports_exclude_a_bound_port(monkeypatch):
    bound_port, free_port = find_free_ports(2)
    monkeypatch.setattr("tests.support.local_cluster._SERVER_PORTS", [bound_port, free_port])
    with socket.create_server(("127.0.0.1", bound_port)):
        assert find_free_ports(2) == [free_port]
