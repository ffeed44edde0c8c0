"""The pods' way to a server on the loopback of the control plane's host."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Iterator

HOST = "10.245.0.1"


class Relay:
    """Leads from `address` to a port on loopback, and counts the bytes that pods get."""

    def __init__(self, port: int) -> None:
        self.downloaded = 0
        self.limit: int | None = None
        self.changed = threading.Condition()
        relay = self

        class Handler(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                with socket.create_connection(("127.0.0.1", port)) as store:
                    up = (self.request, store, False)
                    threading.Thread(target=relay.pump, args=up, daemon=True).start()
                    relay.pump(store, self.request, True)

        class Server(socketserver.ThreadingTCPServer):
            daemon_threads = True
            request_queue_size = 128

        server = Server((HOST, 0), Handler)
        self.address = f"{HOST}:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, daemon=True).start()

    @contextlib.contextmanager
    def stalling_after(self, size: int) -> Iterator[None]:
        """Lets about `size` more bytes down, and holds the rest until the block ends."""
        with self.changed:
            self.limit = self.downloaded + size
        try:
            yield
        finally:
            with self.changed:
                self.limit = None
                self.changed.notify_all()

    def is_stalled(self) -> bool:
        return self.limit is not None and self.downloaded >= self.limit

    def pump(self, source: socket.socket, sink: socket.socket, is_download: bool) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if is_download:
                    with self.changed:
                        self.changed.wait_for(lambda: not self.is_stalled())
                        self.downloaded += len(data)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
