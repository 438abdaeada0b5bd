"""Whether torch, FBGEMM and TorchRec belong together. Versions are read without importing any of them."""

import gc
import importlib.metadata
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fieldcut import FieldcutError

PACKAGES = ("torch", "fbgemm-gpu", "fbgemm-gpu-cpu", "torchrec")
# torch release: the FBGEMM and TorchRec release that is built against it.
_PAIRS = {"2.11": "1.6", "2.12": "1.7", "2.13": "1.8", "2.14": "1.9"}
_DEFAULT_TORCH = "2.13"


def installed() -> dict[str, str]:
    versions = {}
    for name in PACKAGES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def has_driver() -> bool:
    return shutil.which("nvidia-smi") is not None


def problems(versions: Mapping[str, str], driver: bool) -> list[str]:
    builds = [name for name in ("fbgemm-gpu", "fbgemm-gpu-cpu") if name in versions]
    found = [f"{name} is not installed." for name in ("torch", "torchrec") if name not in versions]
    if not builds:
        found.append("FBGEMM is not installed.")
    elif len(builds) > 1:
        found.append("fbgemm-gpu and fbgemm-gpu-cpu are both installed, and they overwrite each other's files.")
    elif builds == ["fbgemm-gpu"] and not _uses_cuda(versions, driver):
        found.append("fbgemm-gpu is the CUDA build, which needs an NVIDIA driver and a CUDA build of torch.")
    if torch := versions.get("torch"):
        if wanted := _PAIRS.get(_release(torch)):
            mismatched = [name for name in (*builds, "torchrec") if _release(versions.get(name, wanted)) != wanted]
            found += [
                f"{name} {versions[name]} does not match torch {torch}, which needs {wanted}." for name in mismatched
            ]
        else:
            found.append(f"torch {torch} is not one of the supported releases, {', '.join(_PAIRS)}.")
    return found


def cure(versions: Mapping[str, str], driver: bool) -> str:
    torch = _release(versions.get("torch", ""))
    torch = torch if torch in _PAIRS else _DEFAULT_TORCH
    fbgemm = "fbgemm-gpu" if _uses_cuda(versions, driver) else "fbgemm-gpu-cpu"
    return (
        "pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu && "
        f"pip install 'torch=={torch}.*' '{fbgemm}=={_PAIRS[torch]}.*' tensordict torchmetrics==1.0.3 tqdm "
        f"pyre-extensions iopath && pip install --no-deps 'torchrec=={_PAIRS[torch]}.*'"
    )


@contextmanager
def importing() -> Iterator[None]:
    """Explain a mismatch of versions if the block fails to import torch, FBGEMM or TorchRec."""
    # They make a million objects that stay, and the collector would look at them again and again.
    gc.disable()
    try:
        yield
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        raise FieldcutError(explain_import_failure(error)) from None
    gc.freeze()
    gc.enable()


def explain_import_failure(error: Exception) -> str:
    versions, driver = installed(), has_driver()
    found = ", ".join(f"{name} {version}" for name, version in versions.items()) or "none of them"
    cause = " ".join(problems(versions, driver)) or f"An import failed: {error}."
    return f"{cause} Found {found}. To get a torch, FBGEMM and TorchRec that work together:\n  {cure(versions, driver)}"


def _uses_cuda(versions: Mapping[str, str], driver: bool) -> bool:
    return driver and not versions.get("torch", "").endswith("+cpu")


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])
