"""Tells the user's files from those of PyTorch, of this package and of other libraries."""

import functools
import os
import site
import sys
import sysconfig
import tempfile

import torch

# The folders of PyTorch and of this package.
INTERNALS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


@functools.cache
def libraries() -> tuple[str, ...]:
    """How the paths of installed and generated code begin."""
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    folders += [x for x in sys.path if x.endswith(("site-packages", "dist-packages"))]  # Those of another environment.
    generated = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or os.path.join(tempfile.gettempdir(), "torchinductor_")
    return (*(folder + os.sep for folder in folders), generated, "<frozen", "<eval_with_key>")
