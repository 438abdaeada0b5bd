"""`fieldcut doctor`: say what is installed, whether it works, and how to mend it."""

import platform
import subprocess
import sys

from fieldcut import __version__
from fieldcut.pipeline.runtime import stack

# In a process of its own, since a mismatched FBGEMM can crash on import.
_TRY_IMPORTS = (
    "import torch, fbgemm_gpu, torchrec; torch.ops.fbgemm.permute_2D_sparse_data; print(torch.cuda.device_count())"
)


def examine() -> int:
    versions, driver = stack.installed(), stack.has_driver()
    for name, version in {"fieldcut": __version__, "python": platform.python_version(), **versions}.items():
        print(f"{name:16}{version}")
    problems = stack.problems(versions, driver)
    tried = subprocess.run([sys.executable, "-P", "-c", _TRY_IMPORTS], capture_output=True, text=True)
    if tried.returncode:
        cause = tried.stderr.strip().splitlines()[-1:] or [f"exit status {tried.returncode}"]
        problems.append(f"Importing them fails: {cause[0]}")
    elif (gpus := int(tried.stdout.split()[-1])) and "fbgemm-gpu" not in versions:
        problems.append("There is a GPU, but FBGEMM is the CPU build.")
    if problems:
        print("", *problems, "", "To get a set that works together:", f"  {stack.cure(versions, driver)}", sep="\n")
        return 1
    print(f"\nAll well. Jobs will run on {f'{gpus} GPU(s) with NCCL' if gpus else 'the CPU with gloo'}.")
    if driver and not gpus:
        print("There is an NVIDIA driver, but torch sees no GPU. Check CUDA_VISIBLE_DEVICES and the build of torch.")
    return 0
