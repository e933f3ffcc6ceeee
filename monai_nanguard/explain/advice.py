"""What to change, in words that fit the evidence."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from monai_nanguard.explain.batch import Field
from monai_nanguard.explain.case import Case
from monai_nanguard.explain.provenance import Culprit
from monai_nanguard.incidents.records import Origin

HALF_WEIGHTS = (
    "Keep the weights in float32 and use torch.autocast instead of .half(). In float16, Adam's eps of 1e-8 rounds "
    "to 0; if the weights must stay half, use eps=1e-4 or bfloat16."
)
IN_PLACE = "Make the step work on a copy of the batch, so that its own operators can be told from the data."
ZERO_EPS = "Give the optimizer a positive eps, such as 1e-8."
OWN_OPTIMIZER = "Look at the optimizer's own arithmetic, and at any code that writes to the weights."
BATCH_NORM = (
    "BatchNorm is training on batches of one sample, so a flat or tiny feature map has almost no variance and its "
    "gradients explode. Use a larger batch, or instance or group normalization."
)

# By a part of the operator's name, in lower case. The first match wins.
_SINGULARITIES = {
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
_SMOOTHED_LOSSES = ("dice.py", "tversky.py", "image_dissimilarity.py")


def for_bad_input(fields: Sequence[Field], whole: bool, traced: bool) -> str:
    keys = sorted({field.key for field in fields if not field.key.startswith("batch")})
    fill = f"FillNonFinited(keys={keys})" if keys else "FillNonFinite()"
    text = f"Put {fill} right after {'LoadImaged' if keys else 'loading'}"
    if traced:
        return f"{text}; if the trace says that a transform made the values, mend that transform."
    if whole:
        text += ": intensity scaling turns one NaN into a whole volume of them"
    return f"{text}. `nanguard scan` lists the bad files, and trace_transforms names a transform that makes NaN."


def for_corrupt_state(names: Sequence[str]) -> str:
    text = "Check the checkpoint that was loaded, and any code outside the guarded step that writes to this state."
    if any("running_" in name for name in names):
        text += " A forward pass in training mode changes running statistics: call eval() before validating."
    return text


def for_divergence(case: Case, culprit: Culprit | None) -> str:
    if not case.growth and case.traits.largest > 1e6:
        return (
            f"The input reaches {case.traits.largest:.3g}. Clip and scale it, for example with ScaleIntensityRanged"
            "(clip=True). SignalFillEmptyd turns Inf into 3.4e38; FillNonFinited does not."
        )
    if not case.growth and culprit and "exp" in culprit.origin.op.lower():
        return "exp overflows float32 above 88: clamp its argument, or use softmax, logsumexp or softplus."
    return "Lower the learning rate or warm it up, and clip the gradients with max_grad_norm=1.0."


def for_blank_input(culprit: Culprit | None) -> str:
    text = (
        "Keep blank crops out: crop with CropForegroundd or RandCropByPosNegLabeld, or put CheckVolumed after the crop "
        "and wrap the dataset in GuardedDataset. FlagZeroInputd shows how common they are."
    )
    mend = _for_singularity(culprit) if culprit and culprit.kind == "singular" else None
    return f"{text} Or mend the operator. {mend}" if mend else text


def for_precision(case: Case, culprit: Culprit | None) -> str:
    if case.traits.largest > 1e3:
        return (
            f"The input reaches {case.traits.largest:.3g}, and float16 ends at 65,504. Scale it first, for example "
            "with NormalizeIntensityd, or use bfloat16."
        )
    origin = culprit.origin if culprit else Origin("", "")
    what = f"module '{origin.module}'" if origin.module else origin.source or "the failing part"
    text = f"Run {what} in float32: inside torch.autocast(device_type, enabled=False), on inputs cast with .float()."
    if culprit and culprit.kind == "overflow":
        return f"{text} bfloat16 has the range too."
    return f"{text} An epsilon below 6e-8 is 0 in float16."


def for_unstable_op(case: Case, culprit: Culprit) -> str:
    text = _for_singularity(culprit) or "Keep this operator's inputs away from where it is undefined, with an epsilon."
    if culprit.origin.phase == "backward":
        text += " Until then, repair_gradients=True keeps such steps."
    if case.traits.empty:
        text += " This batch has an empty target."
    return text


def _for_singularity(culprit: Culprit) -> str | None:
    file = (culprit.origin.source or "").rpartition(":")[0].replace("\\", "/")
    op = culprit.origin.op.lower()
    if "/monai/losses/" in file and file.endswith(_SMOOTHED_LOSSES) and ("div" in op or "log" in op):
        return f"Give {culprit.origin.module or 'the loss'} a positive smooth_nr and smooth_dr, such as 1e-5."
    if culprit.kind == "unmasked" and "softmax" not in op and "attention" not in op:
        return "Replace the constant Inf, such as a mask or a class weight of 1/0, by a finite value."
    return next((text for part, text in _SINGULARITIES.items() if part in op), None)


def for_transient(case: Case) -> str:
    text = (
        "Look for state that a replay does not rewind (counters, other threads), for nondeterministic kernels "
        "(torch.use_deterministic_algorithms) and, if it recurs on one device, for a hardware fault."
    )
    if any(hasattr(module, "_orig_mod") for network in case.networks for module in network.modules()):
        text += " Replays run uncompiled, so try without torch.compile too."
    return text


def for_unknown(culprit: Culprit | None) -> str:
    if culprit and culprit.kind == "uninitialized":
        return "Use torch.zeros there instead of torch.empty."
    if culprit and culprit.kind == "given":
        return "Check the constants, Python numbers and NumPy results that this line uses."
    return "Set output_dir and save_batch=True, and run the saved batch through the step by hand."


def trains_batch_norm_alone(networks: Sequence[nn.Module], batch_size: int) -> bool:
    """Whether a BatchNorm layer takes its statistics from a single sample."""
    modules = (module for network in networks for module in network.modules())
    return batch_size == 1 and any(
        module.training
        and not isinstance(module, nn.SyncBatchNorm)
        and (isinstance(module, _BatchNorm) or str(getattr(module, "original_name", "")).startswith("BatchNorm"))
        for module in modules
    )
