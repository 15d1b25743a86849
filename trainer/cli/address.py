"""`python -m trainer.cli.address HOST[:PORT] SECONDS` finds this node's place for launch/nodes.sh.

Debian and Ubuntu give a machine's own name the address 127.0.1.1, which torchrun and gloo would pass on to the others.
It prints whether torchrun must be told that this is the first host, the node's own address, and the interface for gloo.
"""

import ipaddress
import socket
import sys
import time
from contextlib import suppress
from urllib.parse import urlsplit

import psutil

_PORT = 29400  # torchrun's own


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(socket.gethostbyname(name)).is_loopback
    except OSError:
        return True  # gloo then takes loopback too


def _interfaces() -> dict[str, str]:
    """Map each address to its network interface, with the default route's first."""
    default = ""
    with suppress(OSError), open("/proc/net/route") as routes:
        default = next((row[0] for row in map(str.split, routes) if row[1] == "00000000"), "")
    states = psutil.net_if_stats()
    entries = sorted(psutil.net_if_addrs().items(), key=lambda entry: entry[0] != default)
    found = {a.address: name for name, addresses in entries for a in addresses if a.family == socket.AF_INET}
    return {
        address: name
        for address, name in found.items()
        if not address.startswith("127.") and name in states and states[name].isup
    }


def _reach(host: str, port: int, seconds: float) -> str:
    """Wait for the first host and return our address towards it. torchrun gives up if that host is a minute late."""
    deadline = time.monotonic() + seconds
    told = False
    while True:
        try:
            with socket.create_connection((host, port), 5) as connection:
                return connection.getsockname()[0]
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(f"error: no answer from {host}:{port} in {seconds:.0f} s ({error}). Check it and the network.")
            if not told:
                told = bool(sys.stderr.write(f"waiting for {host}:{port}\n"))
            time.sleep(1)


def main(endpoint: str, seconds: float) -> None:
    parts = urlsplit(f"//{endpoint}")
    interfaces = _interfaces()
    host = parts.hostname or "localhost"
    if host == "localhost" or host.startswith("127.") or ":" in host:  # one machine, or IPv6: left to torchrun
        return print("- - -")
    address = ""
    with suppress(OSError):
        address = socket.gethostbyname(host)
    is_first = address in interfaces or address.startswith("127.")
    if not is_first:
        address = _reach(host, parts.port or _PORT, seconds)
    elif address not in interfaces:
        address = next(iter(interfaces), address)
    if not _is_loopback(socket.gethostname()):
        return print("1" if is_first else "-", "- -")
    print("1" if is_first else "-", address, interfaces.get(address, "-"))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
