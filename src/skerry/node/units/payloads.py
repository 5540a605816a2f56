"""The file in which the server gives a node all that one span's units need.

After the data comes a table, with the place of each unit's id, settings, input and dependencies'
results, and last the table's own offset. Units that share a part share its bytes. The store holds
all of it, so the file can always be written again.
"""

import json
import os
from collections.abc import Callable, Iterable
from typing import BinaryIO, NamedTuple

_TRAILER_BYTES = 8


class Source(NamedTuple):
    """`reads` names the unit's list of results, if it has one."""

    task: int
    id: str
    settings: str
    input: str
    reads: int | None


class Payload(NamedTuple):
    """All but the id are JSON. `results` is empty if they are too large to be given."""

    id: str
    settings: bytes
    input: bytes
    results: bytes


def write(
    file: BinaryIO, units: Iterable[Source], results: Callable[[int], Iterable[str] | None]
) -> None:
    shared: dict[str | int | None, tuple[int, int]] = {}
    table, end = {}, 0

    def put(pieces: Iterable[str]) -> tuple[int, int]:
        nonlocal end
        size = sum(file.write(piece.encode()) for piece in pieces)
        end += size
        return size, end - size

    for unit in units:
        if unit.settings not in shared:
            shared[unit.settings] = put([unit.settings])
        if unit.reads not in shared:
            texts = () if unit.reads is None else results(unit.reads)
            shared[unit.reads] = put(() if texts is None else _as_list(texts))
        table[unit.task] = [
            unit.id,
            shared[unit.settings],
            put([unit.input]),
            shared[unit.reads],
        ]
    file.write(json.dumps(table).encode() + end.to_bytes(_TRAILER_BYTES))


class Payloads:
    """Reads one group's files. Spans are used up in turn, so only one is open."""

    def __init__(self, open_span: Callable[[int], int]) -> None:
        self._open_span = open_span
        self._span = self._file = -1
        self._table: dict[str, tuple[str, list[int], list[int], list[int]]] = {}

    def read(self, span: int, task: int) -> Payload:
        if span != self._span:
            self._open(span)
        name, *parts = self._table[str(task)]
        return Payload(name, *(os.pread(self._file, *part) for part in parts))

    def close(self) -> None:
        if self._file >= 0:
            os.close(self._file)
        self._span = self._file = -1

    def _open(self, span: int) -> None:
        self.close()
        self._file = self._open_span(span)
        end = os.fstat(self._file).st_size - _TRAILER_BYTES
        start = int.from_bytes(os.pread(self._file, _TRAILER_BYTES, end))
        self._table, self._span = json.loads(os.pread(self._file, end - start, start)), span


def _as_list(texts: Iterable[str]) -> Iterable[str]:
    yield "["
    for position, text in enumerate(texts):
        yield f",{text}" if position else text
    yield "]"
