"""The TorchX application behind every component: one agent per machine."""

from collections.abc import Sequence

from torchx import specs

from fieldcut import FieldcutError, __version__
from fieldcut.configs.compose import compose_job
from fieldcut.configs.jobs import JOB_VARIABLE

ENTRYPOINT = "fieldcut"
_REQUEST_KEYS = ("nodes=", "workers=", "device=", "resources.")


def job_app(command: str, overrides: Sequence[str]) -> specs.AppDef:
    try:
        job = compose_job("placement", [word for word in overrides if word.startswith(_REQUEST_KEYS)])
    except FieldcutError as error:
        raise SystemExit(f"fieldcut: {error}") from None
    wanted = job.resources
    # TorchX expands $name in arguments, and turns $$ back into $.
    arguments = [command, *(override.replace("$", "$$") for override in overrides)]
    if job.nodes > 1:
        arguments += [f"node={specs.macros.replica_id}", f"leader=env:{specs.macros.rank0_env}"]
    role = specs.Role(
        name=command,
        image=wanted.image or f"fieldcut:{__version__}",
        entrypoint=ENTRYPOINT,
        args=arguments,
        env={JOB_VARIABLE: specs.macros.app_id},
        num_replicas=job.nodes,
        resource=specs.Resource(wanted.cpus, job.wanted_gpus, wanted.megabytes, devices=wanted.device_counts()),
        max_retries=wanted.retries,
        retry_policy=specs.RetryPolicy.APPLICATION,
        port_map={"rendezvous": wanted.port},
        mounts=specs.parse_mounts([part for mount in wanted.mounts for part in mount.split()]),
    )
    return specs.AppDef(name=f"fieldcut-{command}", roles=[role])
