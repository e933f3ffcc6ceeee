import os
import random
import tracemalloc
import zipfile
from pathlib import Path

import pytest
import torch
from monai.data import MetaTensor
from torch import nn
from torch.utils.serialization import config

from monai_nanguard.checkpoints import stored_tensors
from monai_nanguard.checkpoints.checking import check
from tests.checkpoints.layouts import LAYOUTS, by_torch, in_legacy_format, trained
from tests.support import INF, NAN, make_net

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("nanguard")]


def found(contents, **options):
    torch.save(contents, "file.pt", **options)
    return {each.tensor.name: (each.kind, each.nan, each.inf) for each in check(Path("file.pt")).findings}


@pytest.mark.parametrize("save", LAYOUTS)
def test_a_healthy_checkpoint_is_sound(nanguard, save):
    path = save(*trained())
    status, out, _ = nanguard("checkpoint", path)
    assert status == 0 and f"{path}: sound" in out and f"Newest sound checkpoint: {path}" in out


@pytest.mark.parametrize("save", LAYOUTS)
def test_each_bad_tensor_is_named(nanguard, save):
    net, optimizer = trained()
    net[0].weight.data[0, :2], net[1].running_var[:3] = NAN, torch.tensor([-1, INF, -INF])
    optimizer.state[net[4].weight]["exp_avg_sq"][0, 0] = INF
    status, out, _ = nanguard("checkpoint", save(net, optimizer))
    assert status == 1 and "Bad weights cannot be repaired" in out and out.endswith("No checkpoint is sound.\n")
    assert "0.weight: 2 NaN of 32 (weight)" in out
    assert "1.running_var: 2 Inf and 1 negative of 8 (running statistic)" in out
    assert "state.4.exp_avg_sq: 1 Inf of 8 (optimizer state)" in out


@pytest.mark.parametrize("prepare", [lambda module: module, torch.jit.freeze])
def test_torchscript(nanguard, prepare):
    net = nn.Linear(2, 2).eval()
    net.weight.data[0, 0] = NAN
    prepare(torch.jit.script(net)).save("model.ts")
    status, out, _ = nanguard("checkpoint", "model.ts")
    assert status == 1 and "1 NaN of 4 (weight)" in out


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("chunk", [64, 1 << 20])
def test_the_counts_are_those_of_the_tensors_whatever_their_views(monkeypatch, is_zip, chunk):
    monkeypatch.setattr(stored_tensors, "CHUNK_BYTES", chunk)
    torch.manual_seed(0)
    tensors = {}
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64):
        base = torch.tensor([1, 2, NAN, INF])[torch.randint(4, (5, 6, 7))].to(dtype)
        views = [base, base.permute(2, 0, 1), base[1:, ::2, 3], base[2, :1].expand(3, 7), base[4, 5, 6], base[:0]]
        tensors |= {f"{dtype}_{index}.weight": view for index, view in enumerate(views)}
    counts = {name: ("weight", int(each.isnan().sum()), int(each.isinf().sum())) for name, each in tensors.items()}
    expected = {name: count for name, count in counts.items() if any(count[1:])}
    assert found(tensors, _use_new_zipfile_serialization=is_zip) == expected


def test_unusual_tensors():
    bad, tagged = torch.tensor([1, NAN]), nn.Parameter(torch.tensor([1, NAN]))
    tagged.group = "decay"
    header = {"scl_slope": torch.tensor(NAN)}
    contents = {
        "float8": bad.to(torch.float8_e4m3fn),
        "tagged": tagged,
        "sparse": bad.to_sparse(),
        "meta": MetaTensor(bad, meta=header),
        "healthy": [MetaTensor(torch.ones(2), meta=header), torch.ones(2, device="meta"), torch.ones(2).bool()],
    }
    contents["itself"] = contents
    assert [name.partition(".")[0] for name in found(contents)] == ["float8", "tagged", "sparse", "meta"]


def test_a_file_from_another_device_and_one_without_checksums(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    with config.patch({"save.compute_crc32": False}):
        assert found(torch.tensor([NAN])) == {"tensor": ("weight", 1, 0)}


CAUSAL = nn.Transformer.generate_square_subsequent_mask(3)


@pytest.mark.parametrize(
    ("name", "tensor", "kind"),
    [
        ("attention.causal", CAUSAL, "mask"),
        ("attention.bias", CAUSAL, "mask"),
        ("attention.alibi_mask", CAUSAL - torch.arange(3), "mask"),
        ("best_loss", torch.tensor(INF), "score"),
        ("observer.min_val", torch.full([4], INF), "score"),
        ("attention.mask", CAUSAL * 0, "weight"),
        ("attention.mask", -CAUSAL, "weight"),
        ("mask_head.weight", CAUSAL, "weight"),
        ("mask_token", CAUSAL + torch.arange(3), "weight"),
        ("score.bias", torch.tensor([0, -INF]), "weight"),
        ("loss.log_sigma", torch.tensor(INF), "weight"),
        ("loss_balance", torch.tensor(NAN), "weight"),
    ],
)
def test_what_is_deliberate_in_a_network(name, tensor, kind):
    assert found({"best_model": {**make_net().state_dict(), name: tensor}})[f"best_model.{name}"][0] == kind


def test_what_is_deliberate_beside_a_network(nanguard):
    scores = {"best_metric": torch.tensor(-INF), "metrics": {"per_class": torch.tensor([0.5, NAN])}}
    contents = {"model": make_net().state_dict(), "best": INF, **scores}
    assert {kind for kind, *_ in found(contents).values()} == {"score"}
    status, out, _ = nanguard("checkpoint", "file.pt")
    assert status == 0 and "best_metric: 1 Inf of 1 (no fault, taken for a score)" in out
    assert found({**contents, "temperature": torch.tensor(NAN)})["temperature"][0] == "weight"


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("was_run",)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_code_is_not_run(nanguard, is_zip):
    layer = nn.BatchNorm1d(2)
    layer.running_mean[0] = NAN
    optimizer = {"state": {0: {"exp_avg": torch.zeros(2)}}, "param_groups": []}
    content = {"net": layer.state_dict(), "optimizer": optimizer, "hook": MakesAFolder()}
    torch.save(content, "a.pt", _use_new_zipfile_serialization=is_zip)
    assert nanguard("checkpoint", "a.pt").status == 1 and nanguard("checkpoint", "a.pt", "--repair", "b.pt").status == 0
    assert not Path("was_run").exists()
    torch.load("b.pt", weights_only=False)
    assert Path("was_run").exists()


def test_the_newest_sound_one_goes_by_the_counter_and_else_by_time(nanguard):
    def save(name, time, value=1.0, **counter):
        torch.save({"weight": torch.tensor(value), **counter}, name)
        os.utime(name, (time, time))

    save("a.pt", 3e8, trainer={"iteration": 9})
    save("b.pt", 2e8, trainer={"iteration": 10})
    save("c.pt", 4e8, NAN, trainer={"iteration": 11})
    save("d.pt", 1e8)
    status, out, _ = nanguard("checkpoint", "a.pt", "b.pt", "c.pt")
    assert status == 1 and out.endswith("Newest sound checkpoint: b.pt (iteration 10)\n")
    assert "Newest sound checkpoint: a.pt (written 1979-" in nanguard("checkpoint", "a.pt", "b.pt", "d.pt").out


@pytest.mark.parametrize("save", [by_torch, in_legacy_format])
@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.999])
def test_a_torn_file_is_a_fault_and_the_others_are_still_checked(nanguard, save, share):
    whole = save(*trained())
    Path("torn.pt").write_bytes(whole.read_bytes()[: int(whole.stat().st_size * share)])
    status, out, _ = nanguard("checkpoint", "torn.pt", whole)
    assert status == 1 and "torn.pt: cut off or damaged" in out and f"Newest sound checkpoint: {whole}" in out


@pytest.mark.parametrize("save", [by_torch, in_legacy_format])
def test_a_garbled_file_never_ends_in_a_traceback(nanguard, save):
    whole, draw = save(*trained()).read_bytes(), random.Random(0)
    for _ in range(60):
        garbled = bytearray(whole)
        garbled[draw.randrange(3000)] = draw.randrange(256)
        Path("garbled.pt").write_bytes(garbled)
        assert "Traceback" not in nanguard("checkpoint", "garbled.pt").err


def test_what_is_no_checkpoint_cannot_be_checked(nanguard):
    Path("notes.txt").write_text("lr: 0.1")
    torch.save({"lr": 0.1}, "options.pt")
    with zipfile.ZipFile("bundle.zip", "w") as archive:
        archive.write("notes.txt")
    reasons = {"notes.txt": "not written by torch.save", "options.pt": "no tensor", "bundle.zip": "a zip archive"}
    for name, reason in {**reasons, ".": "is a folder", "absent.pt": "does not exist"}.items():
        status, out, err = nanguard("checkpoint", name)
        assert (status, out) == (2, "") and reason in err and err.count("\n") == 1


def test_long_lists_are_cut_only_among_several_files_and_names_are_escaped(nanguard):
    for name in ("a.pt", "b.pt"):
        torch.save({f"\x1b{index}.weight": torch.tensor(NAN) for index in range(12)}, name)
    assert nanguard("checkpoint", "a.pt").out.count("\\x1b") == 12
    assert nanguard("checkpoint", "a.pt", "b.pt").out.count("and 2 more") == 2


@pytest.mark.parametrize("is_zip", [True, False])
def test_not_even_one_large_tensor_is_held_whole(nanguard, is_zip):
    moment = torch.ones(40, 1 << 20)
    moment[-1, -1] = NAN
    optimizer = {"state": {0: {"exp_avg": moment.t()}}, "param_groups": []}
    torch.save(optimizer, "large.pt", _use_new_zipfile_serialization=is_zip)
    tracemalloc.start()
    status = nanguard("checkpoint", "large.pt", "--repair", "copy.pt").status
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert status == 0 and 1 << 20 < peak < moment.nbytes / 3
    assert not torch.load("copy.pt")["state"][0]["exp_avg"].any()
    for file in Path().glob("*.pt"):
        file.unlink()


@pytest.mark.parametrize("name", ["bestLoss", "lowest_error", "highestAUC", "val_hd95", "valid_acc"])
def test_a_score_is_known_however_it_is_spelled(name):
    assert found({"model": make_net().state_dict(), name: torch.tensor(INF)}) == {name: ("score", 0, 1)}


@pytest.mark.parametrize("counter", ["step", "iter"])
def test_a_plain_loops_counter_outranks_the_time_of_a_copy(nanguard, counter):
    for number in (10, 9):
        torch.save({"model": make_net().state_dict(), counter: number}, f"{number}.pt")
    os.utime("10.pt", (1, 1))
    assert nanguard("checkpoint", "9.pt", "10.pt").out.endswith(f"checkpoint: 10.pt ({counter} 10)\n")


@pytest.mark.parametrize("has_checksums", [True, False])
def test_lost_bytes_fail_the_checksum_if_the_file_has_one(nanguard, has_checksums):
    weights = torch.rand(4096) + 1
    torch.serialization.set_crc32_options(has_checksums)
    try:
        torch.save({"weight": weights}, "model.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert nanguard("checkpoint", "model.pt").status == 0
    Path("model.pt").write_bytes(Path("model.pt").read_bytes().replace(weights[:999].numpy().tobytes(), bytes(3996)))
    status, out, _ = nanguard("checkpoint", "model.pt")
    assert (status, "checksum" in out) == (has_checksums, has_checksums)


def test_weights_that_are_too_large_to_compute_with_are_not_the_ones_to_resume_from(nanguard):
    for epoch, size in enumerate([1.0, 1e3, 1e12]):
        state = {"0.weight": torch.full((4, 4), size), "0.bias": torch.full((4,), 1e6)}
        torch.save({"epoch": epoch, "model": state}, f"{epoch}.pt")
    status, out, _ = nanguard("checkpoint", "0.pt", "1.pt", "2.pt")
    assert status == 1 and "16 beyond 65,504 of 16" in out and "Newest sound checkpoint: 1.pt" in out


@pytest.mark.parametrize("strides", [(0, 0), (1, 0), (1, 1)])
def test_an_expanded_tensor_is_judged_by_its_storage(nanguard, strides):
    values = torch.ones(2 * 10**6).index_fill(0, torch.tensor(0), torch.nan)
    torch.save({"table": values.as_strided((10**6, 10**6), strides)}, "model.pt")
    assert " NaN of 1,000,000,000,000 (weight)" in nanguard("checkpoint", "model.pt").out
