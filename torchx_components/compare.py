"""`torchx run -s local_cuda torchx_components/compare.py KEY=VALUE ...`"""

from torchx import specs

from fieldcut.torchx_components import app


def py(*overrides: str) -> specs.AppDef:
    """Judge a named cut, or columns that might be added.

    Args:
        overrides: settings as key=value, the same as for `fieldcut compare`
    """
    return app.job_app("compare", overrides)
