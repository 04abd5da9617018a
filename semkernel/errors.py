"""What semkernel raises and warns of, besides plain `ValueError` and `TypeError`."""


class BackendError(RuntimeError):
    """A backend that was asked for by name cannot be built or run on this machine.

    Example:
        >>> import torch, semkernel as sk
        >>> try:
        ...     backend = sk.SemanticSoftmax(torch.eye(2), [0, 1], backend="cpu").backend_in_use()
        ... except sk.BackendError:  # no compiler
        ...     backend = "torch"
    """


class InputError(ValueError):
    """A mistake in the labels, options, files or model that a classifier or a command was given.

    Example:
        >>> import semkernel as sk
        >>> try:
        ...     sk.Classifier("google/flan-t5-small", ["joy", "joy"])
        ... except sk.InputError as error:
        ...     print(error)
        the label 'joy' is given twice
    """


class SemkernelWarning(UserWarning):
    """The result is valid, but slower or less meaningful than it should be.

    Example:
        >>> import warnings, torch, semkernel as sk
        >>> with warnings.catch_warnings(action="error", category=sk.SemkernelWarning):
        ...     sk.semantic_softmax(torch.zeros(2), torch.eye(2), [0, 1])  # a fallback would raise
        tensor([0.5000, 0.5000])
    """


class ServerError(RuntimeError):
    """An inference server cannot be reached, or its answer cannot be used.

    Example:
        >>> import semkernel as sk
        >>> name, url = "HuggingFaceTB/SmolLM2-135M-Instruct", "http://localhost:8000"
        >>> try:
        ...     clf = sk.Classifier(name, ["joy", "anger"], server=url)
        ... except sk.ServerError:
        ...     clf = sk.Classifier(name, ["joy", "anger"])  # run it here instead
    """


# What a user can mend. The command line gives these one line, and calls any other error a bug.
USER_ERRORS = (InputError, OSError, ImportError, MemoryError, BackendError, ServerError)
