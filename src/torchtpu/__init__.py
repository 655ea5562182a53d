"""PyTorch on Google's TPUs. `import torch` loads this package; its public interface is `torch.tpu`."""

import torch  # noqa: F401  (first, so that its autoload sees this import under way)

from torchtpu import _autoload, _moved

_moved.install()
_autoload.on_import()
