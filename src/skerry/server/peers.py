"""Connections: who is at the other end, as the kernel tells it, and how many each may hold."""

import asyncio
import socket
import struct
from collections import Counter
from functools import cache, partial

from uvicorn.protocols.http.h11_impl import H11Protocol

from skerry.server.identity import loopback

# In the state of a request that came through the Unix socket, and of no other.
PEER_UID = "peer_uid"
# In that of any other: a function, since looking takes a while and few requests need it.
FIND_LOOPBACK_UID = "find_loopback_uid"

_CREDENTIALS = struct.Struct("iII")
_FIRST_REQUEST_SECONDS = 60
_MAX_CONNECTIONS_PER_PEER = 2000
_connections: Counter[object] = Counter()


class PeerProtocol(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        connection = transport.get_extra_info("socket")
        self._peer: object = self.client and self.client[0]
        if connection.family == socket.AF_UNIX:
            self._peer = peer_uid(connection)
            self.app_state = {**self.app_state, PEER_UID: self._peer}
        else:
            ends = [transport.get_extra_info(end) for end in ("peername", "sockname")]
            finder = cache(partial(loopback.uid_at, *ends))
            self.app_state = {**self.app_state, FIND_LOOPBACK_UID: finder}
        self.patience = self.loop.call_later(_FIRST_REQUEST_SECONDS, self._drop_if_silent)
        _connections[self._peer] += 1
        if _connections[self._peer] > _MAX_CONNECTIONS_PER_PEER:
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self.patience.cancel()
        _connections[self._peer] -= 1
        if not _connections[self._peer]:
            del _connections[self._peer]
        super().connection_lost(exc)

    def _drop_if_silent(self) -> None:
        if not self.cycle:
            self.transport.abort()


def peer_uid(connection: socket.socket) -> int:
    answer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(answer)[1])
