"""`torchx run -s local_cuda torchx_components/recommend.py KEY=VALUE ...`"""

from torchx import specs

from fieldcut.torchx_components import app


def py(*overrides: str) -> specs.AppDef:
    """Recommend unseen items to each user of a raw log.

    Args:
        overrides: settings as key=value, the same as for `fieldcut recommend`
    """
    return app.job_app("recommend", overrides)
