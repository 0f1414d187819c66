"""The scenes that a process has opened last, since their next tiles need them again."""

import threading
from collections.abc import Callable

from datamodules.decoding.scenes import Scene
from datamodules.errors import MediaError

HELD_BYTES = 2**25
_ERROR_BYTES = 2**12
_TURNS = 256


class OpenScenes:
    """The newest `least` are kept whatever their size: an image and its masks. A bad file's fault is kept too."""

    def __init__(self, least: int) -> None:
        self._least, self._bytes, self._changing = least, 0, threading.Lock()
        self._held: dict[object, tuple[Scene | str, int]] = {}
        self._turns = [threading.Lock() for _ in range(_TURNS)]
        """Threads that want the same scene wait for the first."""

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return OpenScenes, (self._least,)

    def get(self, name: object, opener: Callable[[], Scene]) -> Scene:
        with self._turns[hash(name) % _TURNS]:
            found: Scene | str
            try:
                found = known[0] if (known := self._held.get(name)) else opener()
            except MediaError as error:
                found = str(error)
            self._keep(name, found)
        if isinstance(found, str):
            raise MediaError(found)
        return found

    def _keep(self, name: object, found: Scene | str) -> None:
        weight = _ERROR_BYTES if isinstance(found, str) else found.media.weight
        with self._changing:
            self._bytes += weight - self._held.pop(name, (None, 0))[1]
            self._held[name] = found, weight
            while self._bytes > HELD_BYTES and len(self._held) > self._least:
                self._bytes -= self._held.pop(next(iter(self._held)))[1]
