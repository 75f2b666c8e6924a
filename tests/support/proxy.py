"""A network between a test's client and its own PostgreSQL server, which can be made to fail."""

import contextlib
import socket
import threading


class Proxy(contextlib.AbstractContextManager):
    """Each chunk passes `to_server` or `to_client`, which return what to send, or None to cut."""

    def __init__(self, server, url):
        self.to_server = self.to_client = lambda chunk: chunk
        self._target, self._sockets = ("127.0.0.1", server.port), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{server.port}/", f":{self._listener.getsockname()[1]}/")
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += client, server
                for way in (client, server, "to_server"), (server, client, "to_client"):
                    way[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=way, daemon=True).start()

    def _pass_on(self, source, target, way):
        with contextlib.suppress(OSError):
            while (chunk := source.recv(2**16)) and (kept := getattr(self, way)(chunk)) is not None:
                target.sendall(kept)
        _cut(source, target)

    def __exit__(self, *raised):
        _cut(self._listener, *self._sockets)
        for each in (self._listener, *self._sockets):
            each.close()


def _cut(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
