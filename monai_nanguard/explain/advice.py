"""What to change, in words that fit the evidence."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from monai_nanguard import torch_compat
from monai_nanguard.batches.batch import Batch
from monai_nanguard.explain import data_advice
from monai_nanguard.explain.facts import Facts
from monai_nanguard.explain.provenance import Blame
from monai_nanguard.incidents.records import Origin
from monai_nanguard.tensors.fused import HALF

HALF_WEIGHTS = (
    "Keep the weights in float32 and use torch.autocast instead of .half(). In float16, Adam's eps of 1e-8 rounds "
    "to 0; if the weights must stay half, use eps=1e-4 or bfloat16."
)
ZERO_EPS = "Give the optimizer a positive eps, such as 1e-8."
OWN_OPTIMIZER = "Look at the optimizer's own arithmetic, and at any code that writes to the weights."
AT_THE_START = (
    "If you loaded a checkpoint, `nanguard checkpoint FILE...` names the newest sound one. If not, initialize this "
    "tensor: one that is made with torch.empty holds whatever was in memory."
)
FROM_OUTSIDE = (
    "If a checkpoint was loaded during the run, `nanguard checkpoint FILE...` names the newest sound one. If not, look "
    "for code that writes to this tensor, such as a handler, an EMA update or a constraint in a forward pass."
)
CALL_EVAL = "A forward pass in training mode changes running statistics: call eval() before validating."
BAD_STATISTICS = "If they came from a checkpoint, `nanguard checkpoint FILE --repair OUT` resets them."
BAD_MOMENTS = (
    "If that state came from a checkpoint, `nanguard checkpoint FILE --repair OUT` resets it. Or load only the weights "
    "and start a new optimizer. Do not zero one moment alone: the next update would be huge."
)
HALF_MOMENTS = (
    "With float16 weights, a gradient above 255 overflows there: keep them in float32 and use torch.autocast."
)
NAN_RATE = "Look at the scheduler or the formula that sets the learning rate, and at any metric that it is given."
BY_THE_FORWARD_PASS = "Look at the module that updates this buffer, and at the size of the values that it gets."
WRITTEN_BY_THE_FORWARD_PASS = (
    "Look at the module that sets this weight from its input, as ActNorm does from its first batch. If it divides by "
    "the input's spread, add an epsilon."
)
UNINITIALIZED = "Use torch.zeros there instead of torch.empty."
CONSTANTS = "Check the constants, Python numbers and NumPy results that this line uses."
OWN_ARITHMETIC = (
    "Look at the loss function and the arithmetic in the loop. A loss that is an nn.Module is replayed at once; a "
    "plain function is traced at its next occurrence, unless the whole step is compiled."
)
THREADS = "Run that work on the step's own thread for a while, and the next incident will name the operator."
BATCH_NORM = (
    "BatchNorm is training on batches of one sample, so a flat or tiny feature map has almost no variance and its "
    "gradients explode. Use a larger batch, or instance or group normalization."
)

# By a part of the operator's name, in lower case. The first match wins.
_SINGULARITIES = {
    **dict.fromkeys(
        ("eig", "svd"),
        "Equal eigenvalues or singular values have no gradient, and a constant on the diagonal leaves them equal. Part "
        "them with noise: m + 1e-4 * torch.randn_like(m).",
    ),
    "softmax": "Keep one entry of every row unmasked, or mask with torch.finfo(dtype).min instead of -inf.",
    "rsqrt": "Add an epsilon under the root: (x + 1e-8).rsqrt().",
    "sqrt": "The root is NaN below 0 and has an infinite slope at 0: use x.clamp_min(1e-8).sqrt().",
    "log": "Keep the argument positive with x.clamp_min(1e-8), or work on logits with log_softmax or logsigmoid.",
    "pow": "A power below 1 is NaN for a negative base and has an infinite slope at 0: use x.clamp_min(1e-8).",
    "acos": "Clamp the argument to just inside (-1, 1).",
    "asin": "Clamp the argument to just inside (-1, 1).",
    "atanh": "Clamp the argument to just inside (-1, 1).",
    "div": "The denominator is 0: add an epsilon to it.",
    "reciprocal": "The denominator is 0: add an epsilon to it.",
    "mean": "This is the mean of no elements: use sum() / max(count, 1).",
    "nll_loss": "Every target is ignore_index or has weight 0: use reduction='sum' and divide by max(count, 1).",
    "std": "The spread of one value, or its slope at 0, is undefined: use (x.var(correction=0) + 1e-8).sqrt().",
    "var": "The unbiased variance of one value is undefined: pass correction=0.",
    "norm": "The variance is 0: give the normalization a positive eps.",
    "ctc": "A target is longer than its input allows: pass zero_infinity=True.",
}
_SINGULAR_MATRIX = "Add a little to the matrix's diagonal: m + 1e-4 * torch.eye(m.shape[-1], device=m.device)."
_ZERO_SCALE = "A scale has underflowed to 0. Keep it positive: softplus(x) + 1e-6."
_EXP = "exp overflows float32 above 88: clamp its argument, or use softmax, logsumexp or softplus."
_IN_FLOAT32 = "inside torch.autocast(device_type, enabled=False), on {} cast with .float()"
LOSS_IN_FLOAT32 = (
    f"Compute the whole loss in float32, not only this line: {_IN_FLOAT32.format('predictions and targets')}."
)
NO_FLOAT16 = "Give autocast dtype=torch.bfloat16, which has the range of float32, or switch autocast off."
_NOT_BY_ROUNDING = -0.01
_SMOOTHED_LOSSES = ("dice.py", "tversky.py", "image_dissimilarity.py")


def singularity(blame: Blame) -> str:
    """What went wrong in an operator that was given finite values of ordinary size."""
    origin = blame.origin
    if blame.had_zeros:
        return f"Module '{origin.module}' got only zeros, and `{origin.op}` has no finite result for them."
    if _got_negative_values(blame):
        return f"`{origin.op}` got negative values, down to {blame.lowest:.3g}."
    if origin.phase != "backward":
        return f"`{origin.op}` got finite values for which it has no finite result."
    name = origin.op.partition("Backward")[0].lower()
    if name in ("sqrt", "log"):
        return f"`{name}` got 0, where its gradient is infinite."
    return f"`{name}` got a value at which its gradient is infinite or undefined."


def _got_negative_values(blame: Blame) -> bool:
    needs_positive = blame.origin.op in ("log", "log2", "log10", "sqrt", "rsqrt", "pow")
    return needs_positive and blame.kind == "singular" and blame.lowest < _NOT_BY_ROUNDING


def for_divergence(facts: Facts, blame: Blame | None) -> str:
    traits = facts.fault.traits
    if not facts.history.growth and traits.largest > 1e6:
        return f"The input reaches {traits.largest:.3g}. {data_advice.for_unscaled_input(traits.batch)}."
    if not facts.history.growth and blame and "exp" in blame.origin.op.lower():
        return _EXP
    if not (facts.history.growth or facts.fault.trains):
        return "Check the weights with `nanguard checkpoint`, and that the input is scaled as it was in training."
    name = ", the trainer's initial_lr," if traits.batch.is_from_nnunet else ""
    return f"Lower the learning rate{name} to a tenth, and again if that is not enough. A warm-up can help too."


def for_overflow(blame: Blame) -> str:
    """For an operator that overflowed in a run that was not diverging."""
    if "exp" in blame.origin.op.lower():
        return _EXP
    return "Clamp or normalize the values that this line gets: float32 ends at 3.4e38, and a square at 1.8e19."


def for_blank_input(batch: Batch, blame: Blame | None) -> str:
    text = data_advice.for_blank_input(batch)
    fix = _for_singularity(blame) if blame and blame.kind == "singular" else None
    return f"{text} Or fix the operator. {fix}" if fix else text


def in_float32(what: str) -> str:
    return f"Run {what} in float32: {_IN_FLOAT32.format('inputs')}."


def for_precision(facts: Facts, blame: Blame | None, networks: Sequence[nn.Module], has_autocast: bool) -> str:
    traits, origin = facts.fault.traits, blame.origin if blame else None
    module = module_of(origin, networks) if origin else None
    place = f"module '{origin.module}'" if origin and origin.module and module is not None else "this line"
    is_tiny = blame is not None and blame.dtype == torch.float16 and blame.kind == "singular"
    epsilon = " An epsilon below 6e-8 is 0 in float16." if is_tiny else ""
    if traits.largest <= 1e3 and (not has_autocast or (module is not None and _holds_half(module))):
        return (
            f"The values of {place if origin else 'this step'} are half precision by hand, as through .half() or a "
            f"dtype argument. Keep those weights, buffers and inputs in float32.{epsilon}"
        )
    if origin is None:
        text = "Use bfloat16, or switch autocast off for one part of the step after another to find the place."
    elif facts.fault.trains and is_in_loss(origin, networks):
        text = LOSS_IN_FLOAT32  # Its next line would overflow in its turn, or make the loss constant without a sign.
    else:
        text = in_float32("this part of the network" if module is not None and not origin.module else place)
    if traits.largest > 1e3:
        scale = data_advice.for_unscaled_input(traits.batch)
        return f"The input reaches {traits.largest:.3g}, and float16 ends at 65,504. {scale}, or use bfloat16."
    is_too_large = blame is not None and blame.dtype == torch.float16 and blame.kind == "overflow"
    return f"{text} bfloat16 has the range too." if is_too_large else text + epsilon


def _holds_half(module: nn.Module) -> bool:
    return any(tensor.dtype in HALF for tensor in (*module.parameters(False), *module.buffers(False)))


def module_of(origin: Origin, networks: Sequence[nn.Module]) -> nn.Module | None:
    networks = [network for network in networks if next(network.parameters(), None) is not None]
    return next((one for network in networks for name, one in network.named_modules() if name == origin.module), None)


def is_in_loss(origin: Origin, networks: Sequence[nn.Module]) -> bool:
    """Whether the operator ran outside the networks, or in a loss module that one of them holds."""
    module = module_of(origin, networks)
    name = f"{origin.module} {type(module).__name__}".lower()
    return module is None or "loss" in name or "criterion" in name


def for_operator(blame: Blame) -> str:
    return _for_singularity(blame) or "Keep this operator's inputs away from where it is undefined, with an epsilon."


def for_unstable_op(facts: Facts, blame: Blame) -> str:
    if blame.had_zeros:
        return (
            "Find what zeroed that module's input, such as a mask, a crop or a ReLU that never fires. Give the "
            "operator an epsilon only if zeros are right there: otherwise it hides a wrong result."
        )
    if _got_negative_values(blame):
        return (
            "If these values are logits, apply softmax or sigmoid first. If not, find the line that made them "
            "negative. Clamping them would give a finite loss and a wrong model."
        )
    text = for_operator(blame)
    if facts.fault.traits.empty:
        text += " This batch has an empty target."
    return text


def _for_singularity(blame: Blame) -> str | None:
    file = (blame.origin.source or "").rpartition(":")[0].replace("\\", "/")
    op = blame.origin.op.lower()
    if blame.kind == "refused":
        return (
            _ZERO_SCALE if isinstance(getattr(torch.distributions, blame.origin.op, None), type) else _SINGULAR_MATRIX
        )
    if "/monai/losses/" in file and file.endswith(_SMOOTHED_LOSSES) and ("div" in op or "log" in op):
        return f"Give {blame.origin.module or 'the loss'} a positive smooth_nr and smooth_dr, such as 1e-5."
    if blame.kind == "unmasked" and "softmax" not in op and "attention" not in op:
        return "Replace the constant Inf, such as a mask or a class weight of 1/0, by a finite value."
    return next((text for part, text in _SINGULARITIES.items() if part in op), None)


def for_transient(networks: Sequence[nn.Module]) -> str:
    text = (
        "Look for state that a replay does not rewind: keep a counter in a buffer, and draw from a global random "
        "generator. Then look at other threads, at nondeterministic kernels (torch.use_deterministic_algorithms) and, "
        "if it recurs on one device, for a hardware fault."
    )
    if any(torch_compat.is_compiled(module) for network in networks for module in network.modules()):
        text += " Replays run uncompiled, so try without torch.compile too."
    return text


def for_unknown(saves_state: bool, has_folder: bool) -> str:
    if saves_state:
        return "Run the saved step again with replay_incident, and look at its values in a debugger."
    options = "save_state=True" if has_folder else "output_dir and save_state=True"
    return f"Set {options}. replay_incident can then run such a step again, in a debugger."


def trains_batch_norm_alone(networks: Sequence[nn.Module], batch_size: int) -> bool:
    """Whether a BatchNorm layer takes its statistics from a single sample."""
    modules = (module for network in networks for module in network.modules())
    return batch_size == 1 and any(
        module.training
        and (
            isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d)
            or str(getattr(module, "original_name", "")).startswith("BatchNorm")
        )
        for module in modules
    )
