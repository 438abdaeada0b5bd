"""The TorchX application behind every component: one launcher per machine."""

from collections.abc import Sequence

from torchx import specs

from fieldcut import __version__

ENTRYPOINT = "fieldcut"


def launcher_app(command: str, overrides: Sequence[str]) -> specs.AppDef:
    role = specs.Role(
        name=command,
        image=f"fieldcut:{__version__}",
        entrypoint=ENTRYPOINT,
        # TorchX expands $name in arguments, and turns $$ back into $.
        args=[command, *(override.replace("$", "$$") for override in overrides)],
    )
    return specs.AppDef(name=f"fieldcut-{command}", roles=[role])
