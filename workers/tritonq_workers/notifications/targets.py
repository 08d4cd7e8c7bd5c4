"""Which addresses a webhook may be sent to. Nothing here does I/O."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

_HOST_NAME = re.compile(r"([a-z0-9_-]+\.)*[a-z_][a-z0-9_-]*")
_GLOBAL_UNICAST, _NAT64 = IPv6Network("2000::/3"), IPv6Network("64:ff9b::/96")
# Some releases of Python call these global: protocol assignments, 6to4 tunnels, and Azure's host agent.
_NOT_PUBLIC = [ip_network(each) for each in ("192.0.0.0/24", "2002::/16", "168.63.129.16/32")]


class AllowList:
    """Permits public addresses, and the addresses, networks and host names that an operator adds."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._networks: list[IPv4Network | IPv6Network] = []
        for entry in entries:
            if _HOST_NAME.fullmatch(name := _plain(entry)):
                self._names.add(name)
                continue
            try:
                self._networks.append(ip_network(entry))
            except ValueError:
                raise ValueError(
                    "write each entry as a host name, an address or a network such as 10.0.0.0/8, "
                    "with no scheme, port or wildcard"
                ) from None

    def permitted(self, host: str, addresses: Iterable[str]) -> list[str]:
        """Returns those of a host's addresses that a webhook may connect to."""
        return [each for each in addresses if _plain(host) in self._names or self._permits(each)]

    def _permits(self, text: str) -> bool:
        address = _destination(ip_address(text))
        return _is_public(address) or any(address in network for network in self._networks)


def _plain(name: str) -> str:
    return name.lower().removesuffix(".")


def _destination(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """Returns the IPv4 address inside a mapped or NAT64 address, or else the address itself."""
    if isinstance(address, IPv6Address) and (address.ipv4_mapped is not None or address in _NAT64):
        return IPv4Address(address.packed[-4:])
    return address


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    unicast = address in _GLOBAL_UNICAST if address.version == 6 else not address.is_multicast
    return unicast and address.is_global and not any(address in network for network in _NOT_PUBLIC)
