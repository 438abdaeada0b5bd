"""The rules about which package may import which."""

import ast
import sys

import pytest

from tests.helpers import ROOT, shell

TORCH = {"torch", "torchrec", "fbgemm_gpu"}
OWN = {"configs", "models", "selection", "pipeline", "torchx_components"}
FORBIDDEN = {
    "configs": OWN | TORCH | {"torchx"},
    "models": OWN | {"hydra", "omegaconf", "torchx", "pyarrow"},
    "selection": OWN | {"hydra", "omegaconf", "torchx"},
    "pipeline": {"torchx_components", "torchx"},
    "torchx_components": OWN - {"configs"} | TORCH,
}


def imports(path):
    """Top-level packages, with fieldcut's own by their short names."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).removeprefix("fieldcut.").partition(".")[0] for alias in node.names)


@pytest.mark.parametrize("package", FORBIDDEN)
def test_a_package_imports_only_what_it_may(package):
    found = {(name, path.name) for path in (ROOT / package).rglob("*.py") for name in imports(path)}
    assert found and not {entry for entry in found if entry[0] in FORBIDDEN[package] - {package}}


@pytest.mark.parametrize(
    "words", [["--help"], ["manas", "--help"], ["select", "budget.field=3"], ["study", "selectors=[pcb]"]]
)
def test_help_and_mistakes_import_no_torch(words):
    script = "import sys; from fieldcut.pipeline.commands.cli import main; main(); print('torch' in sys.modules)"
    assert shell(sys.executable, "-c", script, *words).stdout.endswith("False\n")
