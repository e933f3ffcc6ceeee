"""What to change about the data. No advice may make a network learn from values that nobody measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from monai_nanguard.batches.batch import Batch, Field
from monai_nanguard.tensors.faults import is_mostly_lost
from monai_nanguard.tensors.values import count_non_finite

IN_PLACE = "Make the step work on a copy of the batch, so that its own operators can be told from the data."
BY_THE_LOOP = "Look at what the script does to the batch before the network gets it, such as a scale factor."
_MASK = (
    "mask them before the loss: `known = label.isfinite(); pred, label = pred.where(known, 0), label.where(known, 0)`"
)
_NNUNET_SCAN = "Run `nanguard scan` on the dataset's folder in nnUNet_raw."
_NNUNET_AGAIN = "Then run `nnUNetv2_plan_and_preprocess --clean` again: training reads only the preprocessed files."


@dataclass(frozen=True)
class Damage:
    """The sample `index` of a field, of whose `size` values `bad` are NaN or Inf."""

    field: Field
    index: int
    bad: int
    size: int


@dataclass(frozen=True)
class DataSource:
    """What is known of the way from the files to a batch.

    Attributes:
        has_compose: False if the dataset is known to load its files without a `Compose`.
        fill_option: How the user of this entry point sets the option `fill`, if it has one.
        bad_share: The largest share of NaN and Inf among the voxels of the samples' files, if those could be read.
    """

    has_compose: bool = True
    fill_option: str = ""
    bad_share: float | None = None

    def how_to_fill(self, keys: Sequence[str]) -> str:
        if not self.has_compose:
            return "call `np.nan_to_num(image)` where the dataset reads a file"
        if self.fill_option:
            return f"use {self.fill_option}"
        transform = f"FillNonFinited(keys={list(keys)}) right after LoadImaged"
        return f"put {transform if keys else 'FillNonFinite() right after loading'}"


def worst_damages(fields: Sequence[Field]) -> list[Damage]:
    """For each key, the sample with the largest share of NaN and Inf."""
    worst: dict[str, Damage] = {}
    for field in fields:
        for index, values in enumerate(field.tensor, field.first):
            if bad := sum(count_non_finite(values)):
                damage = Damage(field, index, bad, values.numel())
                worst[field.key] = max(worst.get(field.key, damage), damage, key=lambda one: one.bad / one.size)
    return list(worst.values())


def for_non_finite(batch: Batch, fields: Sequence[Field], source: DataSource, trains: bool) -> str:
    """What to do about the NaN or Inf in these fields: one instruction for the images, and one for each target."""
    if batch.is_from_nnunet:
        return _for_nnunet(fields)
    fixes, images = [], []
    for damage in worst_damages(fields):
        if traced := batch.traced_fix(damage.field, damage.index):
            fixes.append(traced)
        elif damage.field.role == "target":
            fixes.append(_for_target(damage, trains))
        else:
            images.append(damage)
    if images:
        fixes.insert(0, _for_images(batch, images, source, trains))
    return " ".join(dict.fromkeys(fixes))


def for_mostly_non_finite(key: str, role: str, source: DataSource) -> str:
    """What to do if most samples of the dataset hold NaN or Inf in this part."""
    text = f"Most samples hold NaN or Inf in '{key}', so these values belong to the data."
    if role == "target":
        return f"{text} Do not fill a target, but {_MASK}."
    keys = [key] * key.isidentifier()
    return f"{text} Fill them before any scaling: {source.how_to_fill(keys)}. They become 0 by default."


def _for_target(damage: Damage, trains: bool) -> str:
    text = f"Do not fill '{damage.field.key}': " + (
        "the network would learn the filled value." if trains else "the score would count the filled value."
    )
    if damage.size > 1 and is_mostly_lost(damage.bad, damage.size, "target"):
        return f"{text} This sample has no finite value in it, so fix what made it, or drop the case."
    return f"{text} If these values mean 'missing', {_MASK if trains else _MASK.replace('the loss', 'the metric')}."


def _for_images(batch: Batch, damages: Sequence[Damage], source: DataSource, trains: bool) -> str:
    if source.bad_share == 0:
        if source.has_compose:
            return "The file is sound, so a transform made these values. trace_transforms names that transform."
        return "The file is sound, so the dataset's code made these values. Look for a division by a spread of 0."
    if source.bad_share and source.bad_share >= 0.5:
        return "Most voxels of the file are not finite. Export the case again, or drop it from the list."
    keys = sorted({key for damage in damages if (key := batch.dictionary_key(damage.field))})
    text = f"Fill these voxels before any scaling, which turns one NaN into a whole volume: {source.how_to_fill(keys)}."
    unsure = [damage.field.key for damage in damages if not batch.is_surely_input(damage.field)]
    if unsure and trains:
        text += f" If '{unsure[0]}' is a target or a weight and no image, do not fill its values, but {_MASK}."
    return text


def _for_nnunet(fields: Sequence[Field]) -> str:
    if all(field.role == "target" for field in fields):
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
