"""A proxy on loopback in front of real Valkey, which refuses what managed services refuse."""

import contextlib
import socket
import socketserver
import threading

import libvalkey

MOST_ARGUMENTS = 3999  # as ElastiCache Serverless documents


class Proxy(socketserver.ThreadingTCPServer):
    """Passes commands on to a node, one at a time.

    `replies` maps a command's first word, or first two, to a reply in RESP that is given in place
    of the node's. `before` is called with each command, and may return such a reply too, or raise
    ConnectionError to close the connection.
    """

    daemon_threads = True

    def __init__(self, node, replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.node, self.replies = node, dict(replies)
        self.port = self.server_address[1]
        self.url = node.url.replace(f":{node.port}", f":{self.port}")
        self.before = lambda _command: None
        self.lengths = {}  # the most words that a command of each name has had

    def own_reply(self, command):
        name = command[0].decode().upper()
        self.lengths[name] = max(len(command), self.lengths.get(name, 0))
        if len(command) > MOST_ARGUMENTS:
            return b"-ERR too many arguments\r\n"
        two_words = b" ".join(command[:2]).decode("latin-1").upper()
        return self.before(command) or self.replies.get(two_words) or self.replies.get(name)


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        commands = libvalkey.Reader()
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with (
            contextlib.suppress(ConnectionError),
            socket.create_connection(("127.0.0.1", self.server.node.port)) as node,
        ):
            while data := self.request.recv(1 << 16):
                commands.feed(data)
                while isinstance(command := commands.gets(), list):
                    self.request.sendall(self.server.own_reply(command) or _ask(node, command))


def _ask(node, command):
    """Return a node's reply to one command, as it was sent."""
    node.sendall(libvalkey.pack_command(tuple(command)))
    reader, reply = libvalkey.Reader(notEnoughData=...), b""
    while reader.gets() is ...:
        if not (data := node.recv(1 << 20)):
            raise ConnectionError
        reader.feed(data)
        reply += data
    return reply


@contextlib.contextmanager
def proxy(node, replies=()):
    with Proxy(node, replies) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
