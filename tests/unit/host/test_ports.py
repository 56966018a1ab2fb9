import socket

import pytest

from ttmodel.errors import PortInUseError, UsageError
from ttmodel.host import ports


def test_a_listening_port_is_not_free():
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert not ports.is_port_free("127.0.0.1", server.getsockname()[1])


def test_reserved_ports_are_skipped_until_the_range_is_exhausted():
    assert ports.find_free_port("127.0.0.1", range(20000, 20900)) >= 20900
    with pytest.raises(PortInUseError, match="No port from 20000"):
        ports.find_free_port("127.0.0.1", range(20000, 21000))


def test_a_listen_address_must_be_an_ip_address():
    assert [ports.parse_listen_address(host) for host in ("localhost", "[::1]")] == ["127.0.0.1", "::1"]
    with pytest.raises(UsageError, match="not an IP address"):
        ports.parse_listen_address("my box")


def test_a_server_on_every_interface_is_reached_on_loopback():
    assert [ports.get_base_url(address, 1) for address in ("0.0.0.0", "::")] == ["http://127.0.0.1:1", "http://[::1]:1"]
