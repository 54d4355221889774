"""The runner's end of its socket. It never blocks, so a server that stalls holds back no task."""

import socket
from collections.abc import Callable

from batchctl.runner.protocol import Decoder, FromRunner, Hello, ToRunner, encode
from batchctl.runner.reactor import Reactor, Timer

_READ_SIZE = 64 * 1024
# How long news that no slot waits for is held back, so that much of it shares a commit. Too high, and `status`
# lags behind what runs, and leases run out before they are renewed.
_LINGER = 0.01


class ServerLink:
    """Talks to one server at a time.

    The next is accepted only when the last one's messages are read to their end. So what `hello` leaves out
    was never sent, and will never start.
    """

    def __init__(
        self,
        reactor: Reactor,
        listener: socket.socket,
        hello: Callable[[], Hello],
        on_message: Callable[[ToRunner], None],
    ) -> None:
        self._reactor = reactor
        self._listener = listener
        self._hello = hello
        self._on_message = on_message
        self._server: socket.socket | None = None
        self._decoder = Decoder()
        self._outbox = bytearray()
        self._is_backed_up = False
        self._is_due = False
        self._timer: Timer | None = None
        listener.setblocking(False)
        reactor.watch(listener.fileno(), self._accept)
        self._accept()  # The server that started us connected before it did so.

    @property
    def is_connected(self) -> bool:
        return self._server is not None

    def tell(self, message: FromRunner, can_wait: bool = False) -> None:
        if self._server:
            if not can_wait:
                self._is_due = True
            elif not self._outbox:
                self._timer = self._reactor.after(_LINGER, self._make_due)
            self._outbox += encode(message)

    def flush(self) -> None:
        if not self._server or not self._outbox or not self._is_due:
            return
        if self._timer:
            self._timer.cancel()
        try:
            del self._outbox[: self._server.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:
            self._outbox.clear()  # The server is gone, which reading will find.
        self._is_due = bool(self._outbox)
        if self._is_backed_up != bool(self._outbox):
            self._is_backed_up = bool(self._outbox)
            self._reactor.watch_writable(self._server.fileno(), self._is_backed_up)

    def _make_due(self) -> None:
        self._is_due = True

    def _accept(self) -> None:
        try:
            self._server, _ = self._listener.accept()
        except OSError:
            return
        self._server.setblocking(False)
        self._decoder, self._outbox, self._is_backed_up = Decoder(), bytearray(), False
        self._reactor.forget(self._listener.fileno())
        self._reactor.watch(self._server.fileno(), self._receive)
        self.tell(self._hello())

    def _receive(self) -> None:
        if not self._server:
            return
        try:
            data = self._server.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        for message in self._decoder.feed(data):
            self._on_message(message)
        if not data:
            self._reactor.forget(self._server.fileno())
            self._server.close()
            self._server = None
            self._reactor.watch(self._listener.fileno(), self._accept)
