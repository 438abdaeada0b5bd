import pytest

from fieldcut.pipeline.runtime import stack
from tests.helpers import shell

GOOD = {"torch": "2.13.0+cpu", "fbgemm-gpu-cpu": "1.8.0", "torchrec": "1.8.0"}


@pytest.mark.parametrize(
    ("versions", "driver", "problem", "cure"),
    [
        (GOOD | {"torch": "2.11.0"}, False, "torchrec 1.8.0 does not match torch 2.11.0", "fbgemm-gpu-cpu==1.6.*"),
        (GOOD | {"fbgemm-gpu": "1.8.0"}, False, "both installed", "pip uninstall"),
        ({"torch": "2.13.0", "fbgemm-gpu": "1.8.0", "torchrec": "1.8.0"}, False, "needs an NVIDIA driver", "-cpu==1.8"),
        ({"torch": "2.12.1"}, True, "FBGEMM is not installed", "'fbgemm-gpu==1.7.*'"),
        (GOOD | {"torch": "2.4.0"}, False, "not one of the supported", "torch==2.13.*"),
    ],
)
def test_a_mismatch_is_explained_with_its_cure(versions, driver, problem, cure):
    assert problem in " ".join(stack.problems(versions, driver))
    assert cure in stack.cure(versions, driver)


@pytest.mark.slow
def test_doctor_passes_a_working_install():
    assert "All well" in shell("fieldcut", "doctor").stdout


@pytest.mark.parametrize("command", ["doctor", "train"])
@pytest.mark.slow
def test_a_failing_import_gets_the_cure_and_no_traceback(command, tmp_path):
    (tmp_path / "torchrec.py").write_text("raise OSError('undefined symbol: _ZN3c10')")
    done = shell("env", f"PYTHONPATH={tmp_path}", "fieldcut", command, check=False, cwd=tmp_path)
    printed = done.stdout + done.stderr
    assert done.returncode == 1 and "undefined symbol" in printed and "pip install" in printed
    assert "Traceback" not in printed
