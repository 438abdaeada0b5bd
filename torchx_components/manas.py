"""`torchx run -s local_cuda torchx_components/manas.py KEY=VALUE ...`"""

from torchx import specs

from fieldcut.torchx_components import app


def py(*overrides: str) -> specs.AppDef:
    """Train and evaluate MANAS, or another next-item model.

    Args:
        overrides: settings as key=value, the same as for `fieldcut manas`
    """
    return app.job_app("manas", overrides)
