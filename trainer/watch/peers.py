"""The monitors of a job's nodes swap reports over TCP, through the first node's. No shared disk is needed."""

import hmac
import json
import os
import secrets
import socket
import socketserver
import threading
import time
from contextlib import suppress
from typing import Any

from trainer.storage.files import read_json, write_json
from trainer.watch.node import NodeFolder

Report = dict[str, Any]

PERIOD_SECONDS = 0.4
SILENT_AFTER_SECONDS = 4.0
_MOST_BYTES = 64 << 20


class Peers:
    """Swaps `report`, which has this node's first rank (`node`), `quiet` seconds, `alarmed`, `ranks` and `verdict`."""

    def __init__(self, folder: NodeFolder, report: Report) -> None:
        self.report = report
        self._folder = folder
        self._heard: dict[int, tuple[float, Report]] = {}
        self._token = secrets.token_hex(16)
        work = self._serve if report["node"] == 0 else self._call
        threading.Thread(target=work, daemon=True).start()

    def others(self) -> list[tuple[float, Report]]:
        """Each other node's latest report, with its age in seconds."""
        now = time.monotonic()
        heard = list(self._heard.items())
        return [(now - when, report) for node, (when, report) in heard if node != self.report["node"]]

    def _serve(self) -> None:
        peers = self

        class Handler(socketserver.StreamRequestHandler):
            timeout = SILENT_AFTER_SECONDS

            def handle(self) -> None:
                with suppress(OSError, ValueError):
                    if hmac.compare_digest(self.rfile.readline(100).strip(), peers._token.encode()):
                        report = json.loads(self.rfile.readline(_MOST_BYTES))
                        self.wfile.write(json.dumps(peers._answer(report)).encode() + b"\n")

        class Server(socketserver.ThreadingTCPServer):
            daemon_threads = True

        server = Server(("", 0), Handler, bind_and_activate=False)
        server.socket.close()
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        server.socket = socket.create_server(("", 0), family=family, dualstack_ipv6=both, backlog=1024)
        write_json(self._folder.hub, {"port": server.socket.getsockname()[1], "token": self._token})
        server.serve_forever()

    def _answer(self, report: Report) -> list[tuple[float, Report]]:
        self._heard[report["node"]] = (time.monotonic(), report)
        everyone = [(0.0, self.report), *self.others()]
        if any(other["alarmed"] for _, other in everyone):
            return everyone
        # While all is well, the liveliest node speaks for the job, and traffic grows with nodes, not their square.
        return [everyone[0], min(everyone, key=lambda entry: entry[0] + entry[1]["quiet"])]

    def _call(self) -> None:
        while True:
            time.sleep(PERIOD_SECONDS)
            hub = read_json(self._folder.hub)
            if not hub:
                continue
            address = (os.environ["MASTER_ADDR"], hub["port"])
            with (
                suppress(OSError, ValueError),
                socket.create_connection(address, SILENT_AFTER_SECONDS / 2) as connection,
            ):
                connection.sendall(f"{hub['token']}\n{json.dumps(self.report)}\n".encode())
                for age, report in json.loads(connection.makefile("rb").readline(_MOST_BYTES)):
                    self._heard[report["node"]] = (time.monotonic() - age, report)
