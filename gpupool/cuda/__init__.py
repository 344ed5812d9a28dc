"""The CUDA backend. Importing it loads neither CuPy nor NVRTC."""


def reset() -> None:
    """Forgets every GPU, plan and loaded kernel, as tests must when they swap the GPU or force a kernel."""
    from gpupool.cuda import device, executable

    executable.forget()
    device.forget()
