from collections import defaultdict
from copy import copy

import numpy as np
import pytest
import tensorboardX
import torch
from ignite.engine import Engine, Events
from ignite.handlers.tensorboard_logger import GradsHistHandler, TensorboardLogger, WeightsHistHandler
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.handlers import TensorBoardImageHandler, TensorBoardStatsHandler
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils import tensorboard

from monai_nanguard import NanGuardError, SafeWriter

NAN, INF = float("nan"), float("inf")


@pytest.fixture(params=[tensorboard.SummaryWriter, tensorboardX.SummaryWriter], ids=["torch", "tensorboardX"])
def stock(request, tmp_path):
    with request.param(str(tmp_path)) as writer:
        yield writer


@pytest.fixture
def read(stock, tmp_path):
    """Close the writer, and return for each tag its steps and what was written at them."""

    def read():
        stock.close()
        written = defaultdict(dict)
        for path in tmp_path.rglob("*tfevents*"):
            for event in LegacyEventFileLoader(str(path)).Load():
                for value in event.summary.value:
                    written[value.tag][event.step] = getattr(value, value.WhichOneof("value"))
        return dict(written)

    return read


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("values", "count"),
    [
        ([NAN] * 3, {"nanguard/non_finite/w": 3}),
        ([INF, -INF], {"nanguard/non_finite/w": 2}),
        ([], {"nanguard/empty/w": 1}),
    ],
)
def test_histograms_with_nothing_finite_are_counted_instead(stock, read, values, count):
    with pytest.raises(ValueError):
        stock.add_histogram("w", torch.tensor(values), 7)
    SafeWriter(stock).add_histogram("w", torch.tensor(values), 7)
    assert read() == {tag: {7: number} for tag, number in count.items()}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("bins", ["tensorflow", "auto", 10, [0, 1, 2]])
def test_huge_finite_values_are_kept(stock, read, bins):
    with pytest.raises(ValueError):
        stock.add_histogram("w", np.full(4, 1e30), 0)
    arrays = [np.full(4, 1e30), np.array([-1e30, -2e30]), np.array([-1.7e308, 1.7e308])]
    for step, array in enumerate(arrays):
        SafeWriter(stock).add_histogram("w", array, step, bins)
    written = read()["w"]
    assert [(h.min, h.max, sum(h.bucket)) for h in written.values()] == [(a.min(), a.max(), a.size) for a in arrays]


def test_histograms_of_any_dtype_get_the_finite_values(stock, read, device):
    mixed = torch.tensor([1, NAN, 4, INF], device=device)
    floats = [mixed.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.float8_e5m2, torch.cfloat)]
    floats += [MetaTensor(mixed), torch.nn.Parameter(mixed), mixed.cpu().numpy().astype(">f4"), mixed.tolist()]
    others = [torch.tensor([1, 4]), torch.tensor([True, False]), torch.tensor([2.0**20, 1], dtype=torch.bfloat16)]
    for step, values in enumerate(floats + others):
        SafeWriter(stock).add_histogram(tag="w", values=values, global_step=step)
    written = read()
    assert [(h.num, h.sum) for h in written["w"].values()] == [(2, 5)] * 9 + [(2, 1), (2, 2**20 + 1)]
    assert written["nanguard/non_finite/w"] == dict.fromkeys(range(8), 2)


@pytest.mark.parametrize("options", [{}, {"bins": "auto"}, {"max_bins": 5}])
def test_healthy_values_are_written_as_without_it(stock, read, options):
    values = torch.randn(10, 10, generator=torch.Generator().manual_seed(0))
    for tag, writer in (("stock", stock), ("safe", SafeWriter(stock))):
        writer.add_histogram(tag, values, 1, **options)
        writer.add_scalar(tag, values[0, 0], 2)
    written = read()
    assert written.keys() == {"stock", "safe"}
    assert written["safe"] == written["stock"]


def test_non_finite_scalars_are_left_out(stock, read):
    writer = SafeWriter(stock)
    values = [1, NAN, torch.tensor(INF), np.float32("nan"), 1e39, torch.empty(0), torch.tensor([2.0**20]).bfloat16()]
    for step, value in enumerate(values):
        writer.add_scalar("loss", value, step)
    writer.add_scalars("dice", {"liver": 0.5, "tumour": NAN}, 3)
    assert read() == {
        "loss": {0: 1, 6: 2**20},
        "nanguard/non_finite/loss": {1: 1, 2: 1, 3: 1, 4: 1},
        "nanguard/empty/loss": {5: 1},
        "dice": {3: 0.5},
        "nanguard/non_finite/dice/tumour": {3: 1},
    }


def test_a_huge_integer_is_treated_as_the_float_of_its_size(stock, read):
    writer = SafeWriter(stock)
    for step, value in enumerate([2**70, -(10**39), 10**400]):
        writer.add_scalar("flops", value, step)
        writer.add_scalars("count", {"all": value}, step)
    writer.add_histogram("sizes", [1, 2**70, -(10**400)], 0)
    written = read()
    assert written["flops"] == written["count"] == {0: 2**70}
    assert written["nanguard/non_finite/flops"] == written["nanguard/non_finite/count/all"] == {1: 1, 2: 1}
    assert (written["sizes"][0].max, written["nanguard/non_finite/sizes"]) == (2**70, {0: 1})


def test_ignite_histogram_handlers_survive_a_ruined_model(stock, read, tmp_path):
    model = torch.nn.Linear(2, 1)

    def step(engine, value):
        loss = model(torch.full((2,), value)).sum()
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return loss.item()

    engine, logger = Engine(step), TensorboardLogger(str(tmp_path))
    logger.close()
    logger.writer = SafeWriter(stock)
    logger.attach(engine, WeightsHistHandler(model), Events.ITERATION_COMPLETED)
    logger.attach(engine, GradsHistHandler(model), Events.ITERATION_COMPLETED)
    logger.attach_output_handler(engine, Events.ITERATION_COMPLETED, tag="train", output_transform=lambda loss: loss)
    engine.run([1.0, NAN])
    written = read()
    for tag, count in (("weights/weight", 2), ("grads/weight", 2), ("train/output", 1)):
        assert list(written[tag]) == [1]
        assert written[f"nanguard/non_finite/{tag}"] == {2: count}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_monai_handlers_write_scalars_and_3d_images(stock, read):
    writer = SafeWriter(stock)
    assert isinstance(writer, type(stock))
    engine = Engine(lambda engine, batch: batch[0] * 2)
    TensorBoardStatsHandler(writer, output_transform=lambda output: output.mean()).attach(engine)
    TensorBoardImageHandler(writer, epoch_level=False).attach(engine)
    volumes = torch.rand(1, 1, 4, 4, 4)
    engine.run([(volumes, volumes), (volumes * NAN, volumes)])
    written = read()
    assert list(written["Loss"]) == [1]
    assert written["nanguard/non_finite/Loss"] == {2: 1}
    assert [image.encoded_image_string[:3] for image in written["output_HWD/image"].values()] == [b"GIF"] * 2


def test_as_a_bundle_target_and_a_context_manager(stock, read):
    parser = ConfigParser({"writer": {"_target_": "monai_nanguard.SafeWriter", "writer": stock}})
    with SafeWriter(copy(parser.get_parsed_content("writer"))) as writer:
        writer.add_scalar("loss", NAN, 0)
    assert writer.writer is stock
    assert stock.all_writers is None
    assert read() == {"nanguard/non_finite/loss": {0: 1}}


def test_misuse_is_explained(stock, tmp_path):
    with pytest.raises(NanGuardError, match="wraps a SummaryWriter.*got 'runs'"):
        SafeWriter("runs")
    with TensorboardLogger(str(tmp_path)) as logger, pytest.raises(NanGuardError, match="logger.writer = "):
        SafeWriter(logger)
    with pytest.raises(ValueError, match="'many' is not a valid estimator"):
        SafeWriter(stock).add_histogram("w", np.ones(3), 0, bins="many")
