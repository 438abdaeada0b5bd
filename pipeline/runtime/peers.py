"""The line between a job's launchers, one per machine. It tells each when another fails or vanishes.

A collective can wait for ever on a machine that is gone, so the workers cannot be left to find that out.
"""

import hashlib
import json
import os
import select
import socket
import time
from contextlib import suppress
from typing import Any

from fieldcut import FieldcutError

_JOIN_SECONDS, _SILENCE_SECONDS = 900, 30


class Peers:
    """Machine 0 listens, and the others call it. `terms` must be the same on all of them."""

    def __init__(self, nodes: int, node: int, leader: str, port: int, terms: str) -> None:
        self._node, self._lines = node, dict[int, socket.socket]()
        # The terms may hold a URL's keys, so only their hash travels.
        deadline, terms = time.monotonic() + _JOIN_SECONDS, hashlib.sha256(terms.encode()).hexdigest()
        if node:
            self._lines[0] = _call(leader, port, deadline)
            _send(self._lines[0], {"node": node, "terms": terms})
            self._lines[0].settimeout(_JOIN_SECONDS)
            if refusal := _receive(self._lines[0]).get("refusal", "Machine 0 stopped before the job began."):
                raise FieldcutError(refusal)
        elif nodes > 1:
            refusal = self._admit(nodes, port, terms, deadline)
            for line in self._lines.values():
                _send(line, {"refusal": refusal})
            if refusal:
                raise FieldcutError(refusal)

    def failure(self) -> str | None:
        """What has gone wrong elsewhere, if anything. It does not wait."""
        ready = select.select(list(self._lines.values()), [], [], 0)[0] if self._lines else []
        for node, line in list(self._lines.items()):
            if line in ready:
                news = _receive(line)
                del self._lines[node]
                if failure := news.get("failure", f"Machine {node} is gone or cannot be reached."):
                    return failure
        return None

    def leave(self, failure: str | None) -> None:
        if failure and not failure.startswith("Machine "):
            failure = f"Machine {self._node}: {failure}"
        for line in self._lines.values():
            _send(line, {"failure": failure})

    def _admit(self, nodes: int, port: int, terms: str, deadline: float) -> str:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        with socket.create_server(("", port), family=family, dualstack_ipv6=both) as server:
            while len(self._lines) < nodes - 1:
                server.settimeout(max(deadline - time.monotonic(), 0.01))
                try:
                    line = _watched(server.accept()[0])
                except TimeoutError:
                    return f"Only {len(self._lines) + 1} of {nodes} machines joined. Check nodes= and leader=."
                hello = _receive(line)
                if not isinstance(node := hello.get("node"), int):
                    line.close()  # Not a launcher; a port scan, perhaps.
                    continue
                twice = node in self._lines
                self._lines[-node if twice else node] = line
                if twice or hello.get("terms") != terms:
                    return f"Machine {node} has other settings or workers than machine 0, or is there twice."
        return ""


def leader_address(leader: str) -> str:
    """`env:NAME` is a scheduler's variable for the first machine's address, or for a list that starts with it."""
    if leader.startswith("env:"):
        leader = os.environ.get(leader.removeprefix("env:"), "localhost")
    return leader.split(",")[0]


def _call(leader: str, port: int, deadline: float) -> socket.socket:
    while True:
        try:
            return _watched(socket.create_connection((leader, port), timeout=10))
        except OSError as error:
            if time.monotonic() > deadline:
                raise FieldcutError(f"Cannot reach machine 0 at {leader}:{port}: {error}. Check leader=.") from None
            time.sleep(0.5)


def _watched(line: socket.socket) -> socket.socket:
    line.settimeout(5)
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, 5),
        (socket.TCP_KEEPINTVL, 5),
        (socket.TCP_USER_TIMEOUT, 1000 * _SILENCE_SECONDS),
    ):
        line.setsockopt(socket.IPPROTO_TCP, option, value)
    return line


def _send(line: socket.socket, message: dict[str, Any]) -> None:
    with suppress(OSError):
        line.sendall(json.dumps(message).encode() + b"\n")


def _receive(line: socket.socket) -> dict[str, Any]:
    """Empty if the line is broken."""
    with suppress(OSError, ValueError), line.makefile("rb", buffering=0) as stream:
        if isinstance(message := json.loads(stream.readline(2**16)), dict):
            return message
    return {}
