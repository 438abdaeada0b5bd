"""TorchX components and the `local_cuda` scheduler. Nothing here imports torch."""
