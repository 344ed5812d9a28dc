import pytest
import torch

import gpupool as gp
from gpupool.torch import bridge


@pytest.fixture
def place(backend, monkeypatch):
    """The device for tensors. The emulator runs the kernels' path on CPU tensors, with their real addresses."""
    if backend.name == "emulated":
        backend.xp.machine.host_is_reachable = True
        monkeypatch.setattr(bridge, "uses_kernels", lambda tensor: gp.get_backend() != "numpy")
        monkeypatch.setattr(bridge, "current_stream", lambda device: backend.xp.cuda.get_current_stream().ptr)
    if backend.name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    torch.manual_seed(0)
    return "cuda" if backend.name == "cuda" else "cpu"
