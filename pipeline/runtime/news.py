"""How a job's processes learn that it has failed, and why. They leave word in the store that they met through.

An exchange can wait for ever on a machine that is gone, so the workers cannot be left to find that out.
"""

import threading
import time
from contextlib import suppress

import torch.distributed as dist

# When one rank fails, the others get errors from their broken connections. So a known cause outranks any other error.
_CAUSE, _ERROR = "failure/cause", "failure/error"
_BEAT_SECONDS, _SILENCE_SECONDS = 0.1, 30
# After a failure, the machines keep in touch for this long, so that all of them can name its cause.
_LAST_WORDS_SECONDS = 3


class News:
    """Word of a failure, shared by a job's processes. Only the first cause and the first error of a job are kept."""

    def __init__(self, store: dist.Store, node: int, nodes: int) -> None:
        self._store, self._node, self._nodes = store, node, nodes
        self._own_cause: str | None = None
        self._heard: dict[str, str] = {}
        # Machine 0 watches all the others. Each of them watches it, and hears of the rest from there.
        self._beats = dict.fromkeys([0] if node else range(1, nodes), (0, time.monotonic()))
        # A call to the store waits for ever once machine 0 is gone, so an agent leaves the calls to this thread.
        self._listener = threading.Thread(target=self._listen, daemon=True)

    def signed(self, message: str) -> str:
        return f"Machine {self._node}: {message}" if self._nodes > 1 else message

    def report(self, message: str, is_cause: bool) -> None:
        """Leave a worker's error for its agent."""
        with suppress(dist.DistError):
            self._store.compare_set(_CAUSE if is_cause else _ERROR, "", self.signed(message))

    def follow(self) -> None:
        if self._listener.ident is None:
            self._listener.start()

    def is_bad(self) -> bool:
        return bool(self._heard or self._silent(_SILENCE_SECONDS))

    def conclude(self, own_cause: str | None) -> str:
        """Tell the other machines this one's cause, if it has one. Returns the best account of the failure."""
        self._own_cause = own_cause or self._silent(_SILENCE_SECONDS)
        if self._nodes > 1:
            self.follow()
            time.sleep(_LAST_WORDS_SECONDS)
        else:
            self._exchange()
        cause = self._heard.get(_CAUSE) or self._own_cause or self._silent(_LAST_WORDS_SECONDS - 1)
        return cause or self._heard.get(_ERROR, "")

    def _silent(self, seconds: float) -> str | None:
        gone = [node for node, (_, changed) in self._beats.items() if time.monotonic() - changed > seconds]
        return f"Machine {gone[0]} is gone or cannot be reached." if gone else None

    def _listen(self) -> None:
        with suppress(dist.DistError):
            while True:
                self._exchange()
                time.sleep(_BEAT_SECONDS)

    def _exchange(self) -> None:
        store = self._store
        if self._own_cause:
            store.compare_set(_CAUSE, "", self._own_cause)
        self._heard |= {key: store.get(key).decode() for key in (_CAUSE, _ERROR) if store.check([key])}
        if self._nodes > 1:
            store.add(f"beats/{self._node}", 1)
        for node, (before, _) in list(self._beats.items()):
            if (beats := store.add(f"beats/{node}", 0)) != before:
                self._beats[node] = beats, time.monotonic()
