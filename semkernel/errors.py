"""What semkernel raises and warns of, besides plain `ValueError` and `TypeError`."""


class BackendError(RuntimeError):
    """A backend that was asked for by name cannot be built or run on this machine."""


class WrongResultError(BackendError):
    """A backend's result on this machine differs from PyTorch's."""


class InputError(ValueError):
    """A mistake in the labels, options, files or model that a classifier or a command was given."""


class SemkernelWarning(UserWarning):
    """The result is valid, but slower or less meaningful than it should be."""


class ServerError(RuntimeError):
    """An inference server cannot be reached, or its answer cannot be used."""


# What a user can mend. The command line gives these one line, and calls any other error a bug.
USER_ERRORS = (InputError, OSError, ImportError, MemoryError, BackendError, ServerError)
