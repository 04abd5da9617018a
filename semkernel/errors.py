"""What semkernel raises and warns of, besides `ValueError` and `TypeError`."""


class BackendError(RuntimeError):
    """A backend cannot be built or run on this machine."""


class SemkernelWarning(UserWarning):
    """The result is valid, but slower or less meaningful than it should be."""


class ServerError(RuntimeError):
    """An inference server cannot be reached, or its answer cannot be used."""
