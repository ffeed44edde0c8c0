"""The fleet's link to the store, which can be made slow or be cut."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator

from network import Relay

SLOW_PIECE_BYTES = 8 << 10


class Link(Relay):
    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.bytes_per_second: int | None = None
        self.is_cut = False
        self.turn = threading.Lock()

    @contextlib.contextmanager
    def slowed_to(self, bytes_per_second: int) -> Iterator[None]:
        """For all connections together."""
        self.bytes_per_second = bytes_per_second
        try:
            yield
        finally:
            self.bytes_per_second = None

    @contextlib.contextmanager
    def cut(self) -> Iterator[None]:
        """Closes each connection as soon as it carries anything."""
        self.is_cut = True
        try:
            yield
        finally:
            self.is_cut = False

    def pump(self, source: socket.socket, sink: socket.socket, is_download: bool) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(SLOW_PIECE_BYTES if self.bytes_per_second else 1 << 18):
                if self.is_cut:
                    break
                if is_download:
                    self.let_down(len(data))
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def let_down(self, size: int) -> None:
        if rate := self.bytes_per_second:
            with self.turn:
                time.sleep(size / rate)
        with self.changed:
            self.changed.wait_for(lambda: not self.is_stalled())
            self.downloaded += size
