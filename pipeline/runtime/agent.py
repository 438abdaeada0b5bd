"""Run one worker per device on this machine under torch's elastic agent, and give one message if the job fails."""

import hashlib
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from fieldcut import FieldcutError, __version__
from fieldcut.configs.compose import as_plain
from fieldcut.configs.jobs import PARENT_VARIABLE, PLACEMENT_KEYS
from fieldcut.pipeline.runtime import worker
from fieldcut.pipeline.runtime.news import News
from fieldcut.pipeline.runtime.order import Order
from fieldcut.pipeline.runtime.stopping import STOPPED

_STOP_MESSAGE = "Stopped. The same command goes on from where it was."
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_JOIN_SECONDS = 900


def supervise(order: Order) -> int:
    """The exit status of the job."""
    worker.quiet_libraries()
    with tempfile.TemporaryDirectory(prefix="fieldcut-") as folder:
        agent = _Agent(order, _Rendezvous(order, Path(folder, "store")))
        try:
            failure = agent.explain(agent.run())
        except FieldcutError as error:
            failure = str(error)
        except SignalException as stop:
            agent.stops.append(stop.sigval)
            failure = _STOP_MESSAGE
    if not failure:
        return 0
    show_cursor = "\r\x1b[K\x1b[?25h" * sys.stderr.isatty()
    print(f"{show_cursor}fieldcut: {failure}", file=sys.stderr, flush=True)
    return 128 + agent.stops[0] if agent.stops else STOPPED if failure == _STOP_MESSAGE else 1


class _Rendezvous(StaticTCPRendezvous):
    """Where the machines of a job meet. A TCP store listens on every interface, so one machine uses a file instead."""

    news: News

    def __init__(self, order: Order, file: Path) -> None:
        super().__init__(order.leader, order.job.resources.port, order.node, order.nodes, "fieldcut", _JOIN_SECONDS)
        self._order, self._file = order, file

    def open_store(self) -> dist.Store:
        """A connection of its own, for a worker."""
        if self.world_size == 1:
            return dist.FileStore(str(self._file), -1)
        store = dist.TCPStore(self.master_addr, self.master_port, timeout=self.timeout, wait_for_workers=False)
        return dist.PrefixStore(self.run_id, store)

    def next_rendezvous(self) -> RendezvousInfo:
        if self.world_size == 1:
            met = RendezvousInfo(self.open_store(), 0, 1, RendezvousStoreInfo("localhost", self.master_port))
        else:
            try:
                met = super().next_rendezvous()
            except dist.DistError as error:
                raise FieldcutError(
                    f"The {self.world_size} machines did not meet at {self.master_addr}:{self.master_port}: "
                    f"{str(error).splitlines()[0]} Check nodes=, leader= and resources.port."
                ) from None
        self.news = News(met.store, self.rank, self.world_size)
        terms = self._terms()
        if met.store.compare_set("terms", "", terms).decode() != terms or met.store.add(f"node/{self.rank}", 1) > 1:
            refusal = f"Machine {self.rank} has other settings or workers than another machine, or is there twice."
            raise FieldcutError(self.news.conclude(refusal))
        return met

    def _terms(self) -> str:
        """What all the machines must agree on. The settings may hold a URL's keys, so only their hash travels."""
        order = self._order
        settings = {key: value for key, value in as_plain(order.job).items() if key not in PLACEMENT_KEYS}
        terms = (__version__, order.command, order.nodes, order.workers, settings)
        return hashlib.sha256(repr(terms).encode()).hexdigest()


class _Agent(LocalElasticAgent):
    """The elastic agent of one machine.

    Torch's agent gives stopped workers only 30 s, and does not notice what happens on other machines.

    Workers are forked, which spares each from importing torch. A scheduler retries a job, so the agent does not.
    """

    def __init__(self, order: Order, rendezvous: _Rendezvous) -> None:
        arguments = (order, rendezvous.open_store)
        spec = WorkerSpec(order.command, order.workers, rendezvous, None, worker.main, arguments, 0, 0.02)
        super().__init__(spec, DefaultLogsSpecs(os.devnull), start_method="fork")
        self._meeting, self._parent = rendezvous, os.environ.get(PARENT_VARIABLE)
        self.stops: list[int] = []

    def explain(self, result: RunResult) -> str | None:
        """Why the job failed, if it did."""
        if not result.is_failed():
            return None
        own = "The scheduler that started this job is gone." if self._is_orphan() else None
        for failure in result.failures.values():
            if failure.exitcode < 0:
                name = signal.Signals(-failure.exitcode).name
                own = f"Worker {failure.local_rank} was killed by {name}."
                own += f" It may have run out of memory. {worker.MEMORY_CURE}" * (name == "SIGKILL")
        own = own and self._meeting.news.signed(own)
        if self.stops or any(failure.exitcode == STOPPED for failure in result.failures.values()):
            own = _STOP_MESSAGE
        statuses = [failure.exitcode for failure in result.failures.values()]
        return self._meeting.news.conclude(own) or f"A worker exited with status {statuses[0]}."

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        ignored = {number for number in _STOP_SIGNALS if signal.getsignal(number) == signal.SIG_IGN}
        pids = super()._start_workers(worker_group)

        def stop(received: int, _: object) -> None:
            self.stops.append(received)
            for pid in pids.values():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)

        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN if number in ignored else stop)
        self._meeting.news.follow()
        return pids

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        # Asked first, so that a killed worker is seen no later than the errors that it causes.
        over = self._meeting.news.is_bad() or self._is_orphan() or self.stops.count(signal.SIGINT) > 1
        result = super()._monitor_workers(worker_group)
        return RunResult(WorkerState.FAILED) if over and result.state == WorkerState.HEALTHY else result

    def _shutdown(self, *_: Any, **__: Any) -> None:
        """End the workers at once.

        Workers that were to save have ended by now, and the others may be stuck in an exchange.
        """
        super()._shutdown(signal.SIGKILL)

    def _is_orphan(self) -> bool:
        return bool(self._parent) and str(os.getppid()) != self._parent and not self.stops
