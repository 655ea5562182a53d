"""What the tests of this folder share."""

import contextlib
import inspect
from unittest import mock


@contextlib.contextmanager
def restoring(owner, *names):
    """Undoes a patch that the block applies on top of the package's own."""
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch.object(owner, name, getattr(owner, name)))
        yield


def parameters_of(function):
    return list(inspect.signature(function).parameters)
