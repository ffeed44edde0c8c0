"""What pods need from the node: a way to the S3 server, and the names of Services."""

import contextlib
import socket
import socketserver
import struct
import threading

NODE = "10.244.0.1"


def serve(server: socketserver.BaseServer) -> None:
    threading.Thread(target=server.serve_forever, daemon=True).start()


class Relay:
    """Leads from the node's address to a port on loopback, and counts the bytes that pods get."""

    def __init__(self, port: int) -> None:
        self.downloaded = 0
        self.lock = threading.Lock()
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

        server = Server((NODE, 0), Handler)
        self.address = f"{NODE}:{server.server_address[1]}"
        serve(server)

    def pump(self, source: socket.socket, sink: socket.socket, is_download: bool) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if is_download:
                    with self.lock:
                        self.downloaded += len(data)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


class Dns:
    """Answers queries for IPv4 addresses from `names`."""

    def __init__(self) -> None:
        self.names: dict[str, list[str]] = {}
        dns = self

        class Handler(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                query, listener = self.request
                listener.sendto(dns.answer(query), self.client_address)

        serve(socketserver.UDPServer((NODE, 53), Handler))

    def answer(self, query: bytes) -> bytes:
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode().lower())
            at += 1 + length
        known = self.names.get(".".join(labels))
        wants_ipv4 = query[at + 1 : at + 3] == b"\0\1"
        addresses = known if known and wants_ipv4 else []
        flags = 0x8580 if known else 0x8583  # an authoritative answer, or "no such name"
        head = query[:2] + struct.pack("!5H", flags, 1, len(addresses), 0, 0)
        # Each record points back at the question's name.
        record = struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4)
        return head + query[12 : at + 5] + b"".join(record + socket.inet_aton(a) for a in addresses)
