"""One damaged file among the NIfTI files that a job loads in every epoch."""

from pathlib import Path

import nibabel as nib
import numpy as np
from monai.data import DataLoader, Dataset
from monai.transforms import LoadImaged

from benchmarks.faults.job import EPOCH_LENGTH, make_batch
from benchmarks.faults.scenario import Scenarios

SCENARIOS = Scenarios()
TRAINING, VALIDATION = "training_image_21", "validation_image_2"


def save(file, voxels):
    nib.save(nib.Nifti1Image(voxels, np.eye(4)), file)
    return str(file)


def on_disk(job, name):
    """Let the job train and validate on files. Returns the path of the file that has this name."""

    def loader(use, count):
        batch = {key: values[:, 0].cpu().numpy() for key, values in make_batch(count).items()}
        cases = [
            {key: save(job.folder / f"{use}_{key}_{index}.nii.gz", values[index]) for key, values in batch.items()}
            for index in range(count)
        ]
        return DataLoader(Dataset(cases, LoadImaged(list(batch), ensure_channel_first=True)), batch_size=4)

    job.loader, validation = loader("training", 4 * EPOCH_LENGTH), loader("validation", 12)
    job.validation = lambda epoch: validation
    return Path(job.folder, f"{name}.nii.gz")


def truncate(file):
    file.write_bytes(file.read_bytes()[:-100])


@SCENARIOS.add("File: a truncated training image", TRAINING)
def truncated_in_training(job):
    truncate(on_disk(job, TRAINING))


@SCENARIOS.add("File: a missing training image", TRAINING)
def missing_in_training(job):
    on_disk(job, TRAINING).unlink()


@SCENARIOS.add("File: a truncated validation image", VALIDATION)
def truncated_in_validation(job):
    truncate(on_disk(job, VALIDATION))


@SCENARIOS.add("File: a validation image with a NaN slice", VALIDATION)
def nan_in_validation(job):
    file = on_disk(job, VALIDATION)
    voxels = nib.load(file).get_fdata(dtype="float32")
    voxels[2] = np.nan
    save(file, voxels)
