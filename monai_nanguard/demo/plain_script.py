"""An ordinary training script, which knows of no guard. Its arguments: the checkpoint, the epochs and the images.

The last three images are for validation.
"""

import sys
from pathlib import Path

import torch
from monai.data import CacheDataset, DataLoader, Dataset
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.transforms import Compose, LoadImaged, RandSpatialCropd, ScaleIntensityRanged


def main(checkpoint: str, epochs: str, *images: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    keys = ("image", "label")
    cases = [{"image": image, "label": Path(image).parents[1] / "labels" / Path(image).name} for image in images]
    transforms = [
        LoadImaged(keys, ensure_channel_first=True),
        ScaleIntensityRanged("image", 0.4, 1.0, -1.0, 1.0, clip=True),
        RandSpatialCropd(keys, 24),
    ]
    network = UNet(3, 1, 3, channels=(8, 16), strides=(2,), num_res_units=1, norm="batch")
    dataset = CacheDataset(cases[:-3], Compose(transforms).set_random_state(0), progress=False)
    loader = DataLoader(dataset, batch_size=2, shuffle=True, generator=torch.Generator().manual_seed(0))
    validation = DataLoader(Dataset(cases[-3:], transforms[:2]))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    loss_function = DiceCELoss(to_onehot_y=True, softmax=True)
    for _ in range(int(epochs)):
        network.train()
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_function(network(batch["image"]), batch["label"])
            loss.backward()
            optimizer.step()
            print(f"loss {loss.item():.3f}", flush=True)
        network.eval()
        with torch.no_grad():
            losses = [loss_function(network(batch["image"]), batch["label"]).item() for batch in validation]
        print(f"validation loss {sum(losses) / len(losses):.3f}", flush=True)
    torch.save(network.state_dict(), checkpoint)


if __name__ == "__main__":
    main(*sys.argv[1:])
