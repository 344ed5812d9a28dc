import numpy as np
import pytest

from gpupool.cuda import executable
from tests import calls
from tests.emulator import ALL_ORDERS


def copy(engine, source, target):
    engine.transform(source, target)
    return ()


@pytest.mark.parametrize(("source_type", "target_type"), [("u1", "u1"), ("f2", "f2"), ("i2", "f4"), ("f8", "f8")])
@pytest.mark.parametrize("shape", [(2, 70, 23, 25), (3, 17, 5, 16, 19), (70_001,)])
def test_large_copies_between_views_of_any_order(gpu, shape, source_type, target_type):
    rng = np.random.default_rng(0)
    cells = calls.values(rng, shape, source_type)
    last = np.moveaxis(np.zeros((*shape[:1], *shape[2:], *shape[1:2]), target_type), -1, min(len(shape) - 1, 1))
    for source, target in [
        (cells, last),
        *((calls.stored_oddly(rng, cells), calls.stored_oddly(rng, last)) for _ in range(3)),
    ]:
        copied = gpu.put(target)
        with gpu.forced(None, orders=ALL_ORDERS):
            executable.run(copy, gpu.put(source), copied)
        np.testing.assert_array_equal(copied.get(), cells.astype(target_type))
