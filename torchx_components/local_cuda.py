"""A TorchX scheduler that runs a job on this machine, attached to the user's terminal."""

import logging
import os
import signal
import sys
import sysconfig
import threading
from collections.abc import Iterable
from typing import Any

from torchx.schedulers.local_scheduler import CWDImageProvider, LocalScheduler, ReplicaParam
from torchx.specs import AppDef, AppStatus

from fieldcut.configs.jobs import JOB_VARIABLE, PARENT_VARIABLE


class LocalCudaScheduler(LocalScheduler):
    """The agent that it starts runs one worker per GPU, or one on the CPU."""

    def __init__(self, session_name: str) -> None:
        super().__init__(session_name, CWDImageProvider, extra_paths=[sysconfig.get_path("scripts")])
        # The agent reports its own failure, so TorchX's status dump and log folder notes would only bury it.
        logging.getLogger("torchx.cli.cmd_run").addFilter(lambda record: not isinstance(record.msg, AppStatus))
        logging.getLogger("torchx.schedulers.local_scheduler").setLevel(logging.WARNING)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # Leaving the runner stops the job. TorchX's own handler does so too, but with a traceback.
                signal.signal(number, lambda received, _: sys.exit(128 + received))

    def auto_set_CUDA_VISIBLE_DEVICES(self, role_params: Any, app: AppDef, cfg: Any) -> None:
        # TorchX warns that replicas may share a GPU even where there is only one replica.
        if cfg.get("auto_set_cuda_visible_devices") or sum(role.num_replicas for role in app.roles) > 1:
            super().auto_set_CUDA_VISIBLE_DEVICES(role_params, app, cfg)

    def _get_replica_output_handles(self, replica_params: ReplicaParam) -> tuple[None, None, None]:
        return None, None, None

    def _get_replica_env(self, replica_params: ReplicaParam) -> dict[str, str]:
        # Nothing retries here, so a run folder is named by its time.
        return {**super()._get_replica_env(replica_params), PARENT_VARIABLE: str(os.getpid()), JOB_VARIABLE: ""}

    def log_iter(self, *args: Any, **kwargs: Any) -> Iterable[str]:
        return ()


def create_scheduler(session_name: str, **_: Any) -> LocalCudaScheduler:
    return LocalCudaScheduler(session_name)
