"""`torchx run -s local_cuda torchx_components/predict.py KEY=VALUE ...`"""

from torchx import specs

from fieldcut.torchx_components import app


def py(*overrides: str) -> specs.AppDef:
    """Score raw rows with a trained click model.

    Args:
        overrides: settings as key=value, the same as for `fieldcut predict`
    """
    return app.job_app("predict", overrides)
