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

# From the top down. A part imports only from itself and from those below it; those of one floor are apart.
FLOORS = [
    ["commands"],
    ["report"],
    ["studies", "serving"],
    ["clicks", "sequences"],
    ["training"],
    *([f"data.{name}"] for name in ("stream", "splits", "fields", "sources")),
    ["runtime"],
    ["base"],
]


def imports(path):
    """Whole names, with fieldcut's own by their short ones."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).removeprefix("fieldcut.") for alias in node.names)


@pytest.mark.parametrize("package", FORBIDDEN)
def test_a_package_imports_only_what_it_may(package):
    found = {(name.partition(".")[0], path.name) for path in (ROOT / package).rglob("*.py") for name in imports(path)}
    assert found and not {entry for entry in found if entry[0] in FORBIDDEN[package] - {package}}


@pytest.mark.parametrize("floor", range(len(FLOORS)), ids=[floor[0] for floor in FLOORS])
def test_a_floor_of_the_pipeline_imports_only_from_below(floor):
    for part in FLOORS[floor]:
        allowed = tuple(f"pipeline.{name}." for names in [[part], *FLOORS[floor + 1 :]] for name in names)
        paths = list((ROOT / "pipeline" / part.replace(".", "/")).rglob("*.py"))
        found = {(name, path.name) for path in paths for name in imports(path) if name.startswith("pipeline.")}
        assert paths and not {entry for entry in found if not entry[0].startswith(allowed)}


def test_every_module_of_the_pipeline_stands_on_a_floor():
    paths = (path for path in (ROOT / "pipeline").rglob("*.py") if path.name != "__init__.py")
    folders = {".".join(path.parent.relative_to(ROOT / "pipeline").parts) for path in paths}
    assert folders == {name for floor in FLOORS for name in floor}


@pytest.mark.parametrize(
    "words", [["--help"], ["manas", "--help"], ["select", "budget.field=3"], ["study", "selectors=[pcb]"]]
)
def test_help_and_mistakes_import_no_torch(words):
    script = "import sys; from fieldcut.pipeline.commands.cli import main; main(); print('torch' in sys.modules)"
    assert shell(sys.executable, "-c", script, *words).stdout.endswith("False\n")
