"""The errors that are gpupool's own. Bad arguments raise the built-in `ValueError` and `TypeError`."""


class BackendError(RuntimeError):
    """The CUDA backend is needed but cannot run. The message says what is missing and what to install.

    >>> issubclass(gp.BackendError, RuntimeError)
    True
    """
