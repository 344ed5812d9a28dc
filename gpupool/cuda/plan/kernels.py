"""The kernels of each step, in the order in which they are asked. The last is the general one."""

from types import ModuleType

from gpupool.cuda.plan import conv_direct, conv_general, pool_general, unpool_general, weight_grad_general

CONVOLUTION: tuple[ModuleType, ...] = (conv_direct, conv_general)
POOLING: tuple[ModuleType, ...] = (pool_general,)
UNPOOLING: tuple[ModuleType, ...] = (unpool_general,)
WEIGHT_GRADIENT: tuple[ModuleType, ...] = (weight_grad_general,)


def name(kernel: ModuleType) -> str:
    return kernel.__name__.rpartition(".")[2]
