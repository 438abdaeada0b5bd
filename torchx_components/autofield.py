"""`torchx run -s local_cuda torchx_components/autofield.py KEY=VALUE ...`"""

from torchx import specs

from fieldcut.torchx_components import app


def py(*overrides: str) -> specs.AppDef:
    """Search for fields to cut, prune, retrain and judge the cut.

    Args:
        overrides: settings as key=value, the same as for `fieldcut select`
    """
    return app.job_app("select", overrides)
