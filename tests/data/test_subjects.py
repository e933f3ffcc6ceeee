"""Data in TorchIO's form: each image of a subject is a dictionary with its `path` and its `data`."""

import nibabel as nib
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from monai_nanguard import guard_training
from tests.data.damaged import cross_entropy, damage, has_learned, make_network, recorded, write_cases

pytestmark = [pytest.mark.usefixtures("own_folder"), pytest.mark.filterwarnings("ignore")]


class Subjects(Dataset):
    def __init__(self, count):
        pairs = zip(write_cases(count, "t1"), write_cases(count, "t2"), strict=True)
        files = [{"t1": first["image"], "t2": second["image"], "seg": first["label"]} for first, second in pairs]
        self._subjects = [{key: {"path": path} for key, path in paths.items()} for paths in files]

    def __len__(self):
        return len(self._subjects)

    def __getitem__(self, index):
        return {
            key: {**image, "data": torch.tensor(nib.load(image["path"]).get_fdata(dtype="f4"))[None]}
            for key, image in self._subjects[index].items()
        }


class Queue(Dataset):
    """Reads six subjects at a time through a loader of its own, which is new in each epoch."""

    def __init__(self, subjects):
        self.subjects, self.ready, self.stream = subjects, [], iter(())

    def __len__(self):
        return 2 * len(self.subjects)

    def __getitem__(self, _):
        if not self.ready:
            self.ready = [self.next_subject() for _ in range(6)] * 2
        return self.ready.pop()

    def next_subject(self):
        if (subject := next(self.stream, None)) is None:
            self.stream = iter(DataLoader(self.subjects, collate_fn=lambda samples: samples[0]))
            subject = next(self.stream)
        return subject


@pytest.mark.parametrize("kind", ["nan", "truncated"])
@pytest.mark.parametrize("wrap", [lambda subjects: subjects, Queue], ids=["whole", "queue"])
def test_the_damaged_modality_is_named_as_a_file_of_the_training(wrap, kind):
    loader, network = DataLoader(wrap(Subjects(12)), batch_size=2), make_network()
    file = damage("t2_04.nii.gz", kind)
    optimizer = torch.optim.Adam(network.parameters(), 0.1)
    with guard_training(output_dir="run") as guard:
        for batch in (batch for _ in range(4) for batch in loader):
            optimizer.zero_grad()
            cross_entropy(network((batch["t1"]["data"] + batch["t2"]["data"]) / 2), batch["seg"]["data"]).backward()
            optimizer.step()
    torch.save(network.state_dict(), "last.pt")
    assert has_learned("last.pt") and {(name, use) for name, use, *_ in recorded()} == {(file, "training")}
    assert {sample.name for one in guard.incidents for sample in one.samples} == ({file} if kind == "nan" else set())
