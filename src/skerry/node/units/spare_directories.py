"""Empty directories that serve one unit after another.

Making and removing one takes a block and gives it back. Where the file system tells the disk of
each freed block, as on many cloud machines, that holds a runner up for longer than a short unit.
"""

import itertools
import os
import shutil

_MODE = 0o700


class SpareDirectories:
    def __init__(self, parent: str) -> None:
        self._parent = parent
        self._serials = itertools.count()
        self._spares: list[str] = []

    def take(self) -> str:
        """Under a new name, so that no path which an earlier unit was given leads into it."""
        path = f"{self._parent}/{next(self._serials)}"
        try:
            os.rename(self._spares.pop(), path)
        except (IndexError, FileNotFoundError):
            os.makedirs(path, _MODE)
        return path

    def give_back(self, path: str) -> None:
        """One that its unit has changed, other than by adding files, is removed."""
        spare = f"{path}.spare"
        try:
            os.rename(path, spare)
        except OSError:
            shutil.rmtree(path, ignore_errors=True)
            return
        if _emptied(spare):
            self._spares.append(spare)
        else:
            shutil.rmtree(spare, ignore_errors=True)


def _emptied(path: str) -> bool:
    try:
        directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            for name in os.listdir(directory):
                os.unlink(name, dir_fd=directory)
            return os.fstat(directory).st_mode & 0o777 == _MODE
        finally:
            os.close(directory)
    except OSError:
        return False
