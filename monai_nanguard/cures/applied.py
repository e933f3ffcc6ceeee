"""The hooks that apply a run's cures. A run without a cure has none."""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from monai_nanguard import hooks, torch_compat
from monai_nanguard.cures.cure import Cure
from monai_nanguard.cures.gradients import GradientCure
from monai_nanguard.explain.precision import has_half_weights, in_float32, widened
from monai_nanguard.explain.replay import ReplayableStep
from monai_nanguard.patching import Undo, run_all, undoing
from monai_nanguard.state.step_start import Parts
from monai_nanguard.torch_compat import under_float16

# These read an attribute of a tensor or write to it, so a float32 copy cannot stand in.
_NEEDS_ITS_TENSOR = re.compile(r"__(get|set|setitem|i[a-z]+)__|.*[^_]_|backward|register_hook|retain_grad")


class AppliedCures:
    """Applies cures through hooks on torch's functions, so that the program's objects stay as they are.

    A module is computed in float32 until `close`, and so in validations too. The other cures last from `begin_step`
    to the end of that step. No network is kept alive.

    Args:
        cures_any_gradient: The option `repair_gradients`.
    """

    def __init__(self, cures_any_gradient: bool = False) -> None:
        self.cures: list[Cure] = []
        self._cures_any_gradient = cures_any_gradient
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._searched: object = None
        self._loss: _LossInFloat32 | None = None
        self._undo: list[Undo] = []

    def use(self, cures: Iterable[Cure], networks: Sequence[nn.Module]) -> None:
        """Apply these cures from now on, and no others."""
        self.close()
        self.cures = list(cures)
        self._find_modules(networks)
        if any(cure.uncompiled for cure in self.cures):  # A validation would fuse a scripted network again.
            torch_compat.drop_fused_graphs(networks)
            unfused = torch.jit.optimized_execution(False)
            unfused.__enter__()
            self._undo.append(lambda: unfused.__exit__(None, None, None))
        if any(cure.modules or cure.with_loss for cure in self.cures):
            # A checkpointed module is computed again on autograd's thread. A loop's recording must see the cured call.
            hooks.intercept(self._undo, nn.Module, "__call__", self._call, on_all_threads=True, innermost=True)

    def _find_modules(self, networks: Sequence[nn.Module]) -> None:
        wanted = {module for cure in self.cures for module in cure.modules}
        if wanted and self._searched != (key := list(map(id, networks))):
            self._searched = key
            for name, module in (entry for network in networks for entry in network.named_modules()):
                if (name, torch_compat.class_name(module)) in wanted:
                    self._modules[id(module)] = module

    def begin_step(self, undo: list[Undo], parts: Parts, cures_any: bool = True) -> list[Tensor]:
        """Apply the cures until `undo` is run. Returns the list that `GradientCure.zeroed` is."""
        cures, cures_any = self.cures, cures_any and self._cures_any_gradient
        if not (cures or cures_any):
            return []
        self._find_modules(parts.networks)
        if any(cure.uncompiled for cure in cures):
            stance = torch.compiler.set_stance("force_eager")
            undo.append(lambda: stance.__exit__(None, None, None))
        if any(cure.with_loss for cure in cures):
            outer, mode = self._loss, _LossInFloat32().__enter__()
            self._loss = mode
            undo += [lambda: setattr(self, "_loss", outer), lambda: torch_compat.remove_function_mode(mode)]
        gradients = GradientCure({name for cure in cures for name in cure.operators}, cures_any, parts.scalers)
        if cures_any or any(cure.operators for cure in cures):
            hooks.intercept(undo, torch.autograd, "backward", gradients, innermost=True)
        return gradients.zeroed

    def replaying(self, again: ReplayableStep, parts: Parts, cures_any: bool = True) -> ReplayableStep:
        """`again` with the cures, so that a new fault is not blamed on a cured one."""

        def run(batch: Any) -> Any:
            with undoing() as undo:
                self.begin_step(undo, parts, cures_any)
                return again.run(batch)

        return replace(again, run=run) if self.cures or self._cures_any_gradient else again

    @torch_compat.skip_frame_in_compile
    def _call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        loss = self._loss
        if loss and loss.is_outside() and _is_network(module):
            loss.is_in_network = True
            try:
                output = self._call(call, module, *args, **kwargs)
                return output if _is_trained_in_half(module) else widened(output)
            finally:
                loss.is_in_network = False
        if id(module) in self._modules and (under_float16() or not has_half_weights([module])):
            with in_float32([module]):
                return call(module, *widened(args), **widened(kwargs))
        is_hidden = torch_compat.is_compiled(module) and any(id(one) in self._modules for one in module.modules())
        with torch.compiler.set_stance("force_eager") if is_hidden else nullcontext():
            return call(module, *args, **kwargs)

    def close(self) -> None:
        run_all(self._undo)
        self._modules.clear()
        self._searched = None


def _is_network(module: nn.Module) -> bool:
    """A wrapper or a Lightning module may hold the loss too, so the modules inside it are the networks."""
    is_container = isinstance(module, nn.parallel.DistributedDataParallel) or hasattr(module, "training_step")
    return not is_container and next(module.parameters(), None) is not None


def _is_trained_in_half(module: nn.Module) -> bool:
    return not under_float16() and has_half_weights([module])


class _LossInFloat32(TorchFunctionMode):
    """Takes the calls outside the networks out of float16 autocast. A loss is often a plain function."""

    def __init__(self) -> None:
        super().__init__()
        self.is_in_network = False
        self._thread = threading.get_ident()

    def is_outside(self) -> bool:
        """Whether the step's own thread is in its forward pass, and in no network."""
        is_forward = threading.get_ident() == self._thread and torch_compat.running_node() is None
        return is_forward and not self.is_in_network

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_in_network or torch.compiler.is_compiling() or not (under_float16() and self.is_outside()):
            return func(*args, **kwargs)
        if _NEEDS_ITS_TENSOR.fullmatch(getattr(func, "__name__", "")):
            return func(*args, **kwargs)
        kinds = list(torch_compat.open_autocasts())
        try:
            for kind in kinds:
                torch.set_autocast_enabled(kind, False)
            return func(*widened(args), **kwargs)
        finally:
            for kind in kinds:
                torch.set_autocast_enabled(kind, True)
