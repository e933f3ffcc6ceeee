"""What to change about the data. No advice may make a network learn from values that nobody measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from monai_nanguard.batches.batch import Batch, Field
from monai_nanguard.tensors.faults import is_mostly_lost

IN_PLACE = "Make the step work on a copy of the batch, so that its own operators can be told from the data."
_MASK = (
    "mask them before the loss: `known = label.isfinite(); pred, label = pred.where(known, 0), label.where(known, 0)`"
)
_FIND = "`nanguard scan` lists the bad files. If they are clean, trace_transforms names the transform to fix."
_NNUNET_SCAN = "Run `nanguard scan` on the dataset's folder in nnUNet_raw."
_NNUNET_AGAIN = "Then run `nnUNetv2_plan_and_preprocess --clean` again: training reads only the preprocessed files."


@dataclass(frozen=True)
class Damage:
    """The sample `index` of a field, of whose `size` values `bad` are NaN or Inf."""

    field: Field
    index: int
    bad: int
    size: int


def for_non_finite(batch: Batch, damages: Sequence[Damage]) -> str:
    """What to do about the worst sample of each key that holds NaN or Inf."""
    if batch.is_from_nnunet:
        return _for_nnunet(damages)
    fixes, images, is_traced = [], [], True
    for damage in damages:
        if traced := batch.traced_fix(damage.field, damage.index):
            fixes.append(traced)
            continue
        is_traced = False
        if damage.field.role == "target":
            fixes.append(_for_target(damage))
        else:
            images.append(damage)
    if images:
        fixes.insert(0, _for_images(batch, images))
    return " ".join(dict.fromkeys(fixes if is_traced else [*fixes, _FIND]))


def for_mostly_non_finite(key: str, role: str, has_compose: bool, fill_option: str) -> str:
    """What to do if most samples of the dataset hold NaN or Inf in this part."""
    text = f"Most samples hold NaN or Inf in '{key}', so these values belong to the data."
    if role == "target":
        return f"{text} Do not fill a target, but {_MASK}."
    if not has_compose:
        return f"{text} Fill them where the dataset reads a file, before any scaling: `np.nan_to_num(image)`."
    fill = f"use {fill_option}" if fill_option else "put FillNonFinited right after LoadImaged"
    return f"{text} Fill them as they are loaded: {fill}. They become 0, unless you choose another `replacement`."


def _for_target(damage: Damage) -> str:
    text = f"Do not fill '{damage.field.key}': the network would learn the filled value."
    if damage.size > 1 and is_mostly_lost(damage.bad, damage.size, "target"):
        return f"{text} This sample has no finite value in it, so fix what made it, or drop the case."
    return f"{text} If these values mean 'missing', {_MASK}."


def _for_images(batch: Batch, damages: Sequence[Damage]) -> str:
    keys = sorted({key for damage in damages if (key := batch.dictionary_key(damage.field))})
    fill = f"FillNonFinited(keys={keys}) right after LoadImaged" if keys else "FillNonFinite() right after loading"
    text = f"If a file has a few such voxels, put {fill}: intensity scaling turns one NaN into a whole volume of them."
    if any(is_mostly_lost(damage.bad, damage.size, "image") for damage in damages):
        text = f"Too few values are finite to fill this sample. {text} Drop a file that is mostly NaN."
    unsure = [damage.field.key for damage in damages if not batch.is_surely_input(damage.field)]
    if unsure:
        text += f" If '{unsure[0]}' is a target or a weight and no image, do not fill its values, but {_MASK}."
    return text


def _for_nnunet(damages: Sequence[Damage]) -> str:
    if all(damage.field.role == "target" for damage in damages):
        fix = "Do not fill a label: give its missing voxels the `ignore` label of dataset.json, or remove the case."
    else:
        fix = (
            "nnU-Net's normalization turns one NaN into a whole volume of them. If an image file has only a few, "
            "replace them in that file with its background value; otherwise remove the case."
        )
    return f"{_NNUNET_SCAN} {fix} {_NNUNET_AGAIN}"


def for_huge_values(batch: Batch, field: Field, peak: float) -> str:
    if batch.is_from_nnunet:
        return f"{_NNUNET_SCAN} Clip this case's intensities in its file, or remove the case. {_NNUNET_AGAIN}"
    if field.role == "target":
        return (
            f"Check the units of '{field.key}' in this case: convert it or drop the case. If such a value stands for "
            "'missing', leave it out of the loss. Do not clip a target: the network would learn the clipped value."
        )
    text = "Check this case's units, and clip the input, for example with ScaleIntensityRanged(clip=True)."
    return f"{text} SignalFillEmptyd turns Inf into 3.4e38; FillNonFinited does not." if peak > 1e38 else text


def for_blank_input(batch: Batch) -> str:
    if batch.is_from_nnunet:
        return (
            "Keep blank patches out: raise the trainer's oversample_foreground_percent, and remove any case that "
            "`nanguard scan` finds blank in nnUNet_raw."
        )
    return (
        "Keep blank crops out: crop with CropForegroundd or RandCropByPosNegLabeld, or put CheckVolumed after the crop "
        "and wrap the dataset in GuardedDataset. FlagZeroInputd shows how common they are."
    )


def for_unscaled_input(batch: Batch) -> str:
    """The start of a sentence on how to scale it."""
    if batch.is_from_nnunet:
        return "Scale it first: choose 'zscore' or 'CT' for its channel in dataset.json, and preprocess again"
    return "Scale it first, for example with NormalizeIntensityd"
