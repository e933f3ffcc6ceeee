"""A NaN never costs you a run, and you are told where it came from."""

import lazy_loader as _lazy_loader

__version__ = "0.1.0"

# The names of `__init__.pyi` are imported on first use, so that `nanguard --help` and the scan start without torch.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
__all__.remove("lightning")  # Lightning is optional, so `import *` must not need it.
