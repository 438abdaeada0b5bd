"""`torchx run -s local_cuda torchx_components/train.py KEY=VALUE ...`"""

from torchx import specs

from fieldcut.torchx_components import app


def py(*overrides: str) -> specs.AppDef:
    """Train one click model.

    Args:
        overrides: settings as key=value, the same as for `fieldcut train`
    """
    return app.job_app("train", overrides)
