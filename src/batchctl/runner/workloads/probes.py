"""The port of a service's replica, and the checks of whether it is ready. Nothing here blocks."""

import errno
import os
import random
import re
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from string import Template

from batchctl.runner.errors import CannotStart
from batchctl.runner.event_loop import Reactor
from batchctl.runner.execs import ExecRequest, Execs
from batchctl.runner.launch_options import Probe
from batchctl.runner.processes.spawn import Stdio

# Above Ray's ports, and below those of outgoing connections, one of which could take the port while a model loads.
_PORTS = range(20_000, 30_000)
_PORTS_TRIED = 1000
_READ_SIZE, _TAIL_SIZE = 64 * 1024, 200
_STATUS_LINE = re.compile(rb"HTTP/\d\.\d (\d{3})")
_STATUS_LENGTH = len("HTTP/1.1 200")

# Gets why the probe failed, or an empty string if it passed.
OnResult = Callable[[str], None]


def reserve_port(wanted: int) -> tuple[int, socket.socket]:
    """Returns `wanted`, or a free port for 0. No other replica gets it until the socket is closed.

    The replica may not bind the port for minutes. So the reservation is an abstract Unix socket, which all runners of
    the machine see, and which is not in the replica's way.
    """
    for port in [wanted] if wanted else random.sample(_PORTS, _PORTS_TRIED):
        reservation = socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0batchctl-port-{port}")
            with socket.socket() as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(wanted))  # Closed connections may linger.
                trial.bind(("", port))
        except PermissionError:  # A container may be allowed a low port that we are not.
            return port, reservation
        except OSError as error:
            reservation.close()
            if wanted:
                problem = f"its port, {port}, cannot be used: {error.strerror}"
                raise CannotStart(f"{problem}. Give another, or none and listen on $BATCH_PORT") from None
        else:
            return port, reservation
    raise CannotStart(f"its node has no free port from {_PORTS.start} to {_PORTS.stop - 1}")


def http_request(probe: Probe, address: str, env: Mapping[str, str]) -> bytes:
    """Variables are filled in only here, so that no reply of the server shows a secret."""
    body = os.fsencode(Template(probe["ready_body"]).safe_substitute(env))
    headers = {"host": address, "user-agent": "batchctl-probe", "connection": "close"}
    if body:
        headers |= {"content-type": "application/json", "content-length": str(len(body))}
    for name, value in probe["ready_headers"].items():
        headers[name.lower()] = " ".join(Template(value).safe_substitute(env).splitlines())
    lines = [f"{'POST' if body else 'GET'} {probe['ready_http']} HTTP/1.1", *map(": ".join, headers.items())]
    return os.fsencode("\r\n".join([*lines, "", ""])) + body


class PortCheck:
    """One probe: it connects, and with a request it sends that and reads the status.

    It reads on after the status until it is closed, as many servers log an error if their client leaves early.
    """

    def __init__(self, reactor: Reactor, host: str, port: int, request: bytes, on_result: OnResult) -> None:
        """Raises OSError if there is no descriptor."""
        self._reactor, self._address, self._unsent = reactor, (host, port), request
        self._on_result: OnResult | None = on_result
        self._answer = b""  # as far as its status
        self._is_connected = False
        self._socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._socket.setblocking(False)
        reactor.watch(self._socket.fileno(), self._proceed)
        reactor.watch_writable(self._socket.fileno(), True)
        self._socket.connect_ex(self._address)

    def close(self) -> None:
        self._reactor.forget(self._socket.fileno())
        self._socket.close()

    def _proceed(self) -> None:
        try:
            if not self._is_connected:
                self._connect()
            elif not self._exchange():
                self._finish("closed the connection without an answer")
        except BlockingIOError:
            pass
        except OSError as error:
            self._finish(f"cannot be reached: {error.strerror}")

    def _connect(self) -> None:
        """Connecting again is how a socket says whether the first call has succeeded, failed or goes on."""
        if (error := self._socket.connect_ex(self._address)) not in (0, errno.EISCONN):
            raise OSError(error, os.strerror(error))
        self._is_connected = True
        if not self._unsent:
            self._finish("")

    def _exchange(self) -> bool:
        """Returns whether the connection is still open."""
        if self._unsent:
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
            self._reactor.watch_writable(self._socket.fileno(), bool(self._unsent))
        data = self._socket.recv(_READ_SIZE)
        self._answer = (self._answer + data)[:_STATUS_LENGTH]
        if match := _STATUS_LINE.match(self._answer):
            self._report("" if b"200" <= match[1] < b"400" else f"answered with status {match[1].decode()}")
        elif len(self._answer) == _STATUS_LENGTH:
            self._finish("did not answer in HTTP")
        return bool(data)

    def _finish(self, error: str) -> None:
        self.close()
        self._report(error)

    def _report(self, error: str) -> None:
        on_result, self._on_result = self._on_result, None
        if on_result:
            on_result(error)


class CommandCheck:
    """One probe: it runs a line beside the replica."""

    def __init__(self, reactor: Reactor, execs: Execs, line: str, on_result: OnResult) -> None:
        """Raises OSError, Shortage or CannotStart."""
        self.tail = b""  # of its output
        self._reactor, self._on_result = reactor, on_result
        self._output, write_end = os.pipe()
        try:
            self._process = execs.start(
                ExecRequest(["/bin/sh", "-c", line], {}), Stdio(-1, write_end, write_end), self._on_exit
            )
        except BaseException:
            os.close(self._output)
            raise
        finally:
            os.close(write_end)
        self._is_running = self._is_reading = True
        os.set_blocking(self._output, False)
        reactor.watch(self._output, self._read)

    def close(self) -> None:
        self._stop_reading()
        if self._is_running:
            self._is_running = False
            self._process.kill()

    def _read(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self._output, _READ_SIZE)
            self.tail = (self.tail + data)[-_TAIL_SIZE:]
            if not data:
                self._stop_reading()

    def _stop_reading(self) -> None:
        if self._is_reading:
            self._is_reading = False
            self._reactor.forget(self._output)
            os.close(self._output)

    def _on_exit(self, code: int) -> None:
        if self._is_running:
            self._is_running = False
            if self._is_reading:
                self._read()
            self._on_result(f"exited with code {code if code > 0 else 128 - code}" if code else "")
