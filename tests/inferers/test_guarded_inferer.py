import pickle

import pytest
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.inferers import Inferer, PatchInferer, SliceInferer, SlidingWindowInferer, SlidingWindowSplitter
from torch import nn

from monai_nanguard import BadVolumeError, GuardedInferer, NanGuard
from tests.handlers.volumes import blamed, make_evaluator, make_loader, make_predictor, masks_in, write_cases
from tests.support import INF, NAN, warnings_in

INFERERS = {
    "simple": lambda: None,
    "windows": lambda: SlidingWindowInferer(4, 2, mode="gaussian"),
    "patches": lambda: PatchInferer(SlidingWindowSplitter(4)),
    "patches behind an argmax": lambda: PatchInferer(SlidingWindowSplitter(4), postprocessing=argmax),
    "slices": lambda: SliceInferer(roi_size=(4, 4)),
}


def argmax(logits):
    return logits.argmax(1, keepdim=True).float()


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def volume(value=None):
    image = MetaTensor(torch.rand(1, 1, 8, 8, 8), meta={"filename_or_obj": ["liver_3.nii.gz"]})
    if value is not None:
        image.as_tensor()[..., 5, 5, 5] = value
    return image


def network_for(name):
    return (nn.Conv2d if name == "slices" else nn.Conv3d)(1, 2, 1)


@pytest.mark.parametrize("name", INFERERS)
def test_a_healthy_result_is_bit_identical(name):
    net, image, plain = network_for(name), volume(), INFERERS[name]() or (lambda x, net: net(x))
    result, expected = GuardedInferer(INFERERS[name]())(image, net), plain(image, net)
    assert torch.equal(result, expected) and type(result) is type(expected)


@pytest.mark.parametrize("name", INFERERS)
@pytest.mark.parametrize("value", [NAN, -INF])
def test_a_damaged_volume_raises_with_its_file_and_the_cause(name, value):
    inferer, net = GuardedInferer(INFERERS[name]()), network_for(name)
    for _ in range(2):  # A network is checked in a cheaper way once it has been seen.
        with pytest.raises(BadVolumeError, match=r"(?s)^liver_3.nii.gz: .*Cause: bad_input.*FillNonFinited"):
            inferer(volume(value), net)


class Squares(nn.Conv3d):
    def forward(self, x):
        features = super().forward(x)
        return features * features


def squares():
    net = Squares(1, 2, 1)
    net.weight.data.fill_(1000)
    return net


@pytest.mark.parametrize("name", ["simple", "windows", "patches behind an argmax"])
def test_an_overflow_under_autocast_is_computed_again(name, caplog):
    inferer, net, image = GuardedInferer(INFERERS[name]()), squares(), volume()
    inferer(image, net)
    with torch.autocast("cpu", torch.float16):
        result = inferer(image, net)
        assert torch.is_autocast_enabled("cpu")
    assert torch.equal(result, inferer.inferer(image, net))
    (warning,) = warnings_in(caplog)
    assert warning.startswith("liver_3.nii.gz: ") and "again in float32" in warning


def test_without_the_retry_the_cause_is_precision():
    with torch.autocast("cpu", torch.float16), pytest.raises(BadVolumeError, match="Cause: precision"):
        GuardedInferer(retry_float32=False)(volume(), squares())


def test_nan_weights_and_an_unstable_operator_are_named():
    net = nn.Conv3d(1, 2, 1)
    with pytest.raises(BadVolumeError, match=r"(?s)unstable_op.*Origin: log"):
        GuardedInferer()(volume(-1), lambda x: net(x.log()))
    net.bias.data.fill_(NAN)
    with pytest.raises(BadVolumeError, match=r"corrupt_state.*bias"):
        GuardedInferer(SlidingWindowInferer(4))(volume(), net)


def test_masked_logits_further_arguments_and_several_outputs_pass():
    def net(x, mask, *, scale):
        return {"logits": (x * scale).masked_fill(mask, -INF), "empty": x[:0]}

    image = volume()
    assert GuardedInferer()(image, net, image > 0.5, scale=2)["logits"].isinf().any()


def test_on_a_guarded_engine_a_retry_is_no_fault_and_a_damaged_case_is_excluded(tmp_path):
    guard = NanGuard(bad_cases="exclude")
    loader = make_loader(write_cases(tmp_path, 4, nan=[2]), batch_size=2)
    evaluator = make_evaluator(loader, squares(), inferer=GuardedInferer(SlidingWindowInferer(4)), val_handlers=[guard])
    with torch.autocast("cpu", torch.float16):
        evaluator.run()
    assert blamed(guard) == [("excluded", "image_2.nii.gz")] and "dice" in evaluator.state.metrics


def test_as_a_target_on_an_unguarded_engine_it_ends_the_run_before_the_mask(tmp_path):
    windows = {"_target_": "SlidingWindowInferer", "roi_size": [4, 4, 4]}
    config = {"inferer": {"_target_": "monai_nanguard.GuardedInferer", "inferer": windows}}
    inferer = pickle.loads(pickle.dumps(ConfigParser(config).get_parsed_content("inferer")))
    assert isinstance(inferer, Inferer) and inferer.roi_size == [4, 4, 4]
    with pytest.raises(BadVolumeError, match="image_1.nii.gz"):
        make_predictor(make_loader(write_cases(tmp_path, 3, nan=[1])), tmp_path / "masks", inferer=inferer).run()
    assert list(masks_in(tmp_path / "masks")) == ["image_0.nii.gz"]


@pytest.mark.parametrize("given", [SlidingWindowInferer, nn.Identity(), 96])
def test_anything_but_an_inferer_is_refused(given):
    with pytest.raises(TypeError, match="wraps an inferer"):
        GuardedInferer(given)


class Converts(nn.Conv3d):
    def forward(self, x):
        return self.convert(super().forward(x))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.cfloat,
        lambda x: [x, x[:0]],
        lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    ],
)
def test_any_kind_of_output_of_a_known_network_is_checked(convert):
    net = Converts(1, 2, 1)
    net.convert = convert
    for _ in range(2):
        GuardedInferer()(volume().as_tensor(), net)
    with pytest.raises(BadVolumeError):
        GuardedInferer()(volume(NAN).as_tensor(), net)


@pytest.mark.parametrize("place", [0, 7])
def test_one_bad_patch_among_hundreds_is_seen_behind_an_argmax(place):
    inferer = GuardedInferer(PatchInferer(SlidingWindowSplitter(1), postprocessing=argmax))
    net, image = squares(), volume()
    inferer(image, net)
    image.as_tensor()[..., place, 3, 3] = 1e30
    with pytest.raises(BadVolumeError, match="Inf in the output of Squares"):
        inferer(image, net)


def test_setting_an_attribute_of_the_inferer_reaches_it():
    inferer = GuardedInferer(SlidingWindowInferer(4))
    inferer.roi_size, inferer.retry_float32, inferer.note = 8, False, "kept here"
    assert inferer.roi_size == inferer.inferer.roi_size == 8
    assert not inferer.retry_float32 and not hasattr(inferer.inferer, "note")
