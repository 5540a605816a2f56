"""How long a rush of submissions may keep spans from the runner."""

from collections import deque

_LONGEST_SECONDS = 1.0


class Lateness:
    """`due` is the id of the last span that may wait no longer."""

    def __init__(self) -> None:
        self.due = 0
        self._seen: deque[tuple[float, int]] = deque()

    def note(self, newest_span: int, now: float) -> None:
        if newest_span > (self._seen[-1][1] if self._seen else self.due):
            self._seen.append((now, newest_span))
        while self._seen and now - self._seen[0][0] >= _LONGEST_SECONDS:
            self.due = max(self.due, self._seen.popleft()[1])
