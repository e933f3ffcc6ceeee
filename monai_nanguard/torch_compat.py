"""Every private name of torch that this package uses.

tests/test_torch_compat.py holds torch to this contract, and `check_torch` tells a user whose torch has broken it.
"""

from __future__ import annotations

import math
import sys
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from importlib import import_module
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from monai_nanguard.errors import NanGuardError
from monai_nanguard.patching import Undo, set_until

F = TypeVar("F", bound=Callable[..., Any])

_PRIVATE_NAMES = (
    *("_foreach_norm", "_foreach_copy_", "_foreach_mul_", "Tensor._values", "Tensor._version", "UntypedStorage._cdata"),
    *("_C.DisableTorchFunction", "_C.DisableTorchFunctionSubclass", "_C._group_tensors_by_device_and_dtype"),
    *("_C._current_autograd_node", "autograd._get_sequence_nr", "_C._are_functorch_transforms_active"),
    *("_C._pop_torch_function_stack", "_C._push_on_torch_function_stack", "_C._len_torch_function_stack"),
    *(
        "nn.Module._call_impl",
        "distributions.Distribution._validate_args",
        "utils.data.DataLoader._get_iterator",
        "utils.data.dataloader._BaseDataLoaderIter._next_data",
    ),
    *("utils._python_dispatch.TorchDispatchMode", "nn.parallel.DistributedDataParallel._pre_forward"),
)


def check_torch(names: Sequence[str] = _PRIVATE_NAMES) -> None:
    """Refuse a version of torch that lacks a private name which the guard needs."""
    missing = []
    for name in names:
        try:
            attrgetter(name)(torch)
        except AttributeError:
            missing.append(name)
    if missing:
        raise NanGuardError(
            f"torch {torch.__version__} has no {', '.join(f'torch.{name}' for name in missing)}, so it cannot be "
            "guarded. Upgrade monai-nanguard, or pip install 'torch==2.13'."
        )


_SKIP_CODE = "skip_code" if torch.__version__ < "2.7.0a0" else "set_code_exec_strategy"
check_torch(("_disable_dynamo", f"_C._dynamo.eval_frame.{_SKIP_CODE}"))  # Decorators need these on import.


# Tensors


def without_subclasses() -> AbstractContextManager[Any]:
    """Inside, a tensor subclass acts as a plain tensor. Each operation on a MetaTensor would copy its metadata."""
    return torch._C.DisableTorchFunctionSubclass()


def norms(tensors: Sequence[Tensor], dtype: torch.dtype | None) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), 2, dtype=dtype)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def scale_all(tensors: list[Tensor], factor: float) -> None:
    torch._foreach_mul_(tensors, factor)


def by_device_and_dtype(tensors: Sequence[Tensor]) -> dict[Any, list[int]]:
    """The positions of the tensors of each `(device, dtype)`."""
    groups = torch._C._group_tensors_by_device_and_dtype([list(tensors)], True)
    return {key: places for key, (_, places) in groups.items()}


def loss_kernels() -> Any:
    """The namespace through which every way of calling a loss of `torch.nn` reaches its kernel."""
    return torch._C._nn


def let_distributions_take_nan(undo: list[Undo]) -> None:
    """Until `undo` is run, a distribution does not raise for its arguments, unless it is asked to."""
    kind = torch.distributions.Distribution
    undo.append(partial(kind.set_default_validate_args, kind._validate_args))
    kind.set_default_validate_args(False)


def sparse_values(tensor: Tensor) -> Tensor:
    """The values of a sparse COO tensor as they are stored, so that writing to them changes it."""
    return tensor._values()


def version_of(tensor: Tensor) -> int:
    """A counter that rises when the tensor is written to."""
    with without_subclasses():
        return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    """`version_of` for each of many weights."""
    try:
        return list(map(attrgetter("_version"), tensors))
    except RuntimeError:  # One was made in inference mode.
        return list(map(version_of, tensors))


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


# Modules and optimizers


def buffer_table(module: nn.Module) -> Any:
    return module._buffers


def parameter_table(module: nn.Module) -> Any:
    return module._parameters


def module_call_code() -> Any:
    """The code of the frame in which a module is called. Its `self` is that module."""
    return nn.Module._call_impl.__code__


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or else this one."""
    return getattr(module, "_orig_mod", module)


def class_name(module: nn.Module) -> str:
    """The name of a module's class as the user wrote it, also if the module has been compiled or scripted."""
    inner = uncompiled(module)
    return str(getattr(inner, "original_name", type(inner).__name__))


def is_compiled(module: nn.Module) -> bool:
    return uncompiled(module) is not module or getattr(module, "_compiled_call_impl", None) is not None


def has_compiled() -> bool:
    """Whether `torch.compile` has worked on any code of this process."""
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """False for a wrapper that derives from `Optimizer` and never ran its constructor, which sets the hooks up."""
    return "_optimizer_step_pre_hooks" in vars(optimizer) and hasattr(type(optimizer).step, "__wrapped__")


@cache
def loader_iterator() -> type:
    return import_module("torch.utils.data.dataloader")._BaseDataLoaderIter


def has_stock_iterator(loader: Any) -> bool:
    return type(loader)._get_iterator is torch.utils.data.DataLoader._get_iterator and "_get_iterator" not in vars(
        loader
    )


def set_persistent_sampler(loader: Any, sampler: Any) -> None:
    """Give the next pass of a loader whose workers outlast a pass this source of indices."""
    if loader._iterator is not None:
        loader._iterator._index_sampler = sampler


def route_batches(iterator: Any, handler: Callable[[Callable[[], Any]], Any]) -> None:
    """Let a loader's iterator yield `handler(fetch)`. The reference is weak: its workers end when it is dropped."""
    known = weakref.ref(iterator)
    iterator._next_data = lambda: handler(partial(type(known())._next_data, known()))  # type: ignore[union-attr]


def is_from_dataset(error: BaseException, has_workers: bool) -> bool:
    """Whether a loader's error comes from making a batch, and not from its sampler, a timeout or a dead worker."""
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1].co_name == "reraise" if has_workers else any(code.co_name == "fetch" for code in frames)


# GradScaler and autocast. The scaler's public `state_dict` would wait for the device on every step.


def scaler_tensors(scaler: Any) -> tuple[Tensor, ...]:
    """The loss scale and the steps since it last changed. There are none before the scaler's first use."""
    return () if scaler._scale is None else (scaler._scale, scaler._growth_tracker)


def scaler_start(scaler: Any) -> tuple[float, ...]:
    """The values that `scaler_tensors` begin with."""
    return scaler._init_scale, scaler._init_growth_tracker


def scaler_state_dict(scaler: Any, values: Sequence[float]) -> dict[str, Any]:
    """The scaler's `state_dict`, had its tensors these values. It does not use the device."""
    host_scaler = object.__new__(type(scaler))
    scale, tracker = values or scaler_start(scaler)
    vars(host_scaler).update(
        vars(scaler), _scale=None, _growth_tracker=None, _init_scale=scale, _init_growth_tracker=tracker
    )
    return host_scaler.state_dict()


def forget_scaler_step(scaler: Any) -> None:
    """Let the scaler start afresh, whatever stage of a step it is in."""
    scaler._per_optimizer_states = defaultdict(scaler._per_optimizer_states.default_factory)


def switch_off_autocast(undo: list[Undo], region: Any) -> None:
    if region._enabled:
        set_until(undo, region, "_enabled", False)


def divisor_of(node: Any) -> float:
    """The plain number by which this autograd node divides, or 1."""
    other = node._saved_other if node.name() == "DivBackward0" else None
    is_number = isinstance(other, Tensor) and other.is_cpu and not (other.ndim or other.requires_grad)
    return float(other) if is_number or isinstance(other, int | float) else 1.0  # type: ignore[arg-type]


# Replays


def dispatch_mode_class() -> Any:
    return import_module("torch.utils._python_dispatch").TorchDispatchMode


def without_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


@cache
def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    """The positions and names of the arguments that an operator changes in place. No replay is safe without this."""
    arguments = enumerate(op._schema.arguments)
    return tuple((index, arg.name) for index, arg in arguments if arg.alias_info and arg.alias_info.is_write)


def running_node() -> tuple[str, int] | None:
    """The name and number of the autograd node that is running, or `None` in the forward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node.name(), node._sequence_nr())


def latest_node_number() -> int:
    return torch.autograd._get_sequence_nr() - 1


def remove_function_mode(mode: Any) -> None:
    """Take one mode off the stack, wherever in it the mode is."""
    stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)


# DistributedDataParallel

DDP_BEFORE_FORWARD, DDP_AFTER_FORWARD = "_pre_forward", "_post_forward"


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def collectives_so_far(group: Any) -> float:
    """NaN for MPI and plugins, which do not count. It equals no other count, so any code may have had a collective."""
    try:
        return group._get_sequence_number_for_group()
    except RuntimeError:
        return math.nan


def is_joining(wrapper: Any) -> bool:
    return wrapper._join_config.enable


def communication_states(wrapper: Any) -> list[Any]:
    return [state for _, state in wrapper._comm_hooks]


# torch.compile

_DYNAMO = "torch._dynamo.eval_frame"
FUSED_NODE = "DifferentiableGraph"  # In the name of TorchScript's autograd node for many operators.


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, without importing the compiler before the first call."""
    return cast(F, torch._disable_dynamo(function))


def skip_frame_in_compile(function: F) -> F:
    """The compiler does not start on this function, and still compiles what it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    if _SKIP_CODE == "skip_code":
        frames.skip_code(function.__code__)
    else:
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def is_compiler_busy() -> bool:
    """Whether any thread is compiling a frame. `is_compiling` covers only a part of that time."""
    lock = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
    return repr(lock).startswith("<locked")  # An RLock has no `locked()` before Python 3.14.


def drop_fused_graphs(networks: Iterable[nn.Module]) -> None:
    """Make scripted networks forget their optimized graphs, in which one autograd node stands for many operators."""
    for module in (module for network in networks for module in network.modules()):
        forward: Any = getattr(module, "forward", None)
        if isinstance(forward, torch.ScriptMethod):
            forward._debug_flush_compilation_cache()  # type: ignore[attr-defined]


def is_in_compiled_code(frame: Any) -> bool:
    """Whether this frame, or one that has called it, is the wrapper that `torch.compile` puts around code."""
    while frame and not (frame.f_globals.get("__name__") == _DYNAMO and "callback" in frame.f_code.co_freevars):
        frame = frame.f_back
    return frame is not None


def is_being_traced() -> bool:
    """Whether operators are being recorded or transformed here, so that the guard must add none."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return is_capturing or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


@cache
def _device_types() -> tuple[str, ...]:
    accelerator = accelerator_in_use()
    known = accelerator is not None and torch.amp.is_autocast_available(accelerator.type)
    return ("cpu", accelerator.type) if accelerator and known else ("cpu",)


def open_autocasts() -> dict[str, torch.dtype]:
    """The autocast regions that are open here, by type of device."""
    return {kind: torch.get_autocast_dtype(kind) for kind in _device_types() if torch.is_autocast_enabled(kind)}


def under_float16() -> bool:
    """Whether float16 autocast is on here."""
    return torch.float16 in open_autocasts().values()


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))


def accelerator_in_use() -> torch.device | None:
    try:
        return torch.accelerator.current_accelerator()
    except RuntimeError:  # torch 2.6 raises if there is none.
        return None
