"""One suite on three backends: NumPy, the kernels emulated on the CPU, and the kernels on a GPU."""

import contextlib
import os

import pytest
from hypothesis import HealthCheck, settings

import gpupool as gp
from gpupool.cuda import device
from tests.devices import Device, Host
from tests.emulator import emulated

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@contextlib.contextmanager
def _opened(name):
    if name == "numpy":
        with gp.use_backend("numpy"):
            yield Host()
    elif name == "emulated":
        with emulated(), gp.use_backend("cuda"):
            yield Device(name, device.cupy())
    else:
        if reason := device.unusable_reason():
            (pytest.fail if os.environ.get("GPUPOOL_BACKEND") == "cuda" else pytest.skip)(f"needs a GPU: {reason}")
        with gp.use_backend("cuda"):
            yield Device(name, device.cupy())


@pytest.fixture(params=["numpy", "emulated", "cuda"])
def backend(request):
    with _opened(request.param) as opened:
        yield opened


@pytest.fixture(params=["emulated", "cuda"])
def gpu(request):
    with _opened(request.param) as opened:
        yield opened


@pytest.fixture
def host():
    with _opened("numpy") as opened:
        yield opened


@pytest.fixture
def emulator():
    with _opened("emulated") as opened:
        yield opened


@pytest.fixture
def real_gpu():
    with _opened("cuda") as opened:
        yield opened


@pytest.fixture
def hopper(gpu):
    if device.describe(device.current()).capability != 90:
        pytest.skip("needs a Hopper GPU")
    return gpu
