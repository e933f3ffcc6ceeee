"""Python runs this at the start of every process under `nanguard run`. It waits for torch, and does not import it."""

import os
import sys
from contextlib import suppress
from importlib import import_module


def _wait_for_torch() -> None:
    with suppress(ImportError):  # A child may be another Python, which does not have this package.
        from monai_nanguard.imports import when_imported

        # In two steps, since it may be this package's own module that is importing torch.
        compat, first_use = "monai_nanguard.torch_compat", "monai_nanguard.loops.first_use"

        def start() -> None:
            import_module("monai_nanguard").guard_training()

        when_imported([], compat, lambda _: import_module(first_use).wait_for_first_use(start))
        when_imported([], "torch", lambda _: import_module(compat))


def _run_the_hidden_one() -> None:
    """This file hides any `sitecustomize` of the user's or the system's. PYTHONPATH stays, for the children."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    own = sys.modules.pop(__name__)
    try:
        import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    try:
        _run_the_hidden_one()
    finally:
        _wait_for_torch()
