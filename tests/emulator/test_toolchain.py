"""The g++ build and its cache."""

import dataclasses

import numpy as np
import pytest

from gpupool.cuda import compiler
from tests.emulator import KernelError, load_kernel, native
from tests.emulator.toolchain import BuildError

SOURCE = """#include "common/value.cuh"
#if __CUDA_ARCH__ >= 800
extern "C" __global__ void __launch_bounds__((THREADS),
                                             2)
    recent(int* to) {
  __shared__ int staged[512]; to[0] = staged[0] = VALUE + __CUDA_ARCH__;
}
#endif
"""


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    native.runtime()  # from the usual cache
    (tmp_path / "common").mkdir()
    (tmp_path / "recent.cu").write_text(SOURCE)
    (tmp_path / "common/value.cuh").write_text("constexpr int VALUE = 1;")
    monkeypatch.setattr(compiler, "KERNELS", tmp_path)
    monkeypatch.setenv("GPUPOOL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path


def test_editing_a_header_rebuilds_and_nothing_else_does(cp, kernels):
    def result():
        target = cp.empty(1, np.int32)
        load_kernel("recent.cu", "recent", THREADS=1)((1,), (1,), (target,))
        return target.item()

    assert result() == 901
    (kernels / "common/unused.cuh").write_text("")
    assert result() == 901
    (kernels / "common/value.cuh").write_text("constexpr int VALUE = 2;")
    assert result() == 902
    assert len(list(kernels.glob("cache/emulator/*.so"))) == 2


def test_launch_bounds_and_static_shared_memory_are_read_and_lines_keep_their_numbers(cp, kernels):
    recent = load_kernel("recent.cu", "recent", THREADS=96)
    assert recent.max_threads_per_block == 96
    assert recent.max_dynamic_shared_size_bytes == 46 * 1024
    with pytest.raises(KernelError, match=r"at recent\.cu:6"):
        recent((1,), (1,), (0,))


def test_the_target_decides_which_kernels_exist(cp, kernels):
    cp.machine.gpu = dataclasses.replace(cp.machine.gpu, capability=75)
    with pytest.raises(KernelError, match="kernel named recent"):
        load_kernel("recent.cu", "recent", THREADS=1)


@pytest.mark.parametrize(("header", "message"), [("", r"recent\.cu:6:.*VALUE"), ('asm volatile("exit;");', "no twin")])
def test_a_build_error_says_where(cp, kernels, header, message):
    (kernels / "common/value.cuh").write_text(header)
    with pytest.raises(BuildError, match=message):
        load_kernel("recent.cu", "recent", THREADS=1)
