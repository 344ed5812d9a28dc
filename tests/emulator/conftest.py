import pytest

from tests.emulator import emulated


@pytest.fixture
def cp():
    with emulated() as cupy:
        yield cupy
