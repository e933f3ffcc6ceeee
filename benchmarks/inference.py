"""What GuardedInferer, and a guard on an evaluator, add to a healthy inference."""

from functools import partial
from statistics import median

import torch
from monai.engines import SupervisedEvaluator
from monai.inferers import PatchInferer, SliceInferer, SlidingWindowInferer, SlidingWindowSplitter
from monai.networks.nets import UNet

from benchmarks.peers import quietly
from benchmarks.tables import table, verdict
from benchmarks.timing import in_turn, milliseconds, ratio, seconds
from monai_nanguard import GuardedInferer, NanGuard

TARGET = 0.02


def run(quick):
    side, window, rounds = (16, 8, 3) if quick else (64, 48, 30)
    torch.manual_seed(0)
    image = torch.rand(1, 1, side, side, side)
    nets = {dims: Timed(UNet(dims, 1, 2, (16, 32, 64), (2, 2), num_res_units=2)).eval() for dims in (2, 3)}
    windows = SlidingWindowInferer(window, overlap=0.25)
    inferers = {
        "`SlidingWindowInferer`": (windows, nets[3]),
        "`PatchInferer`": (PatchInferer(SlidingWindowSplitter(side // 2)), nets[3]),
        "`SliceInferer`": (SliceInferer(roi_size=(side, side), sw_batch_size=4), nets[2]),
    }
    rows = []
    with torch.no_grad(), quietly():
        for name, (inferer, net) in inferers.items():
            plain, guarded = partial(inferer, image, net), partial(GuardedInferer(inferer), image, net)
            if not torch.equal(plain(), guarded()):
                raise RuntimeError(f"The guard has changed the result of {name}.")
            rows.append(compare(f"`GuardedInferer` around {name}", net, plain, guarded, rounds, TARGET))
        plain, guarded = (
            SupervisedEvaluator("cpu", [{"image": image}], nets[3], 1, inferer=windows, val_handlers=handlers).run
            for handlers in ([], [NanGuard(bad_cases="exclude")])
        )
        rows.append(compare("`NanGuard` on an evaluator with `SlidingWindowInferer`", nets[3], plain, guarded, rounds))
    note = f"A UNet on one volume of {side}³ voxels, {rounds} times each, with 95% confidence intervals."
    yield table("Healthy inference", ("What", "Unguarded, ms", "Whole call", "Own time", "Target"), rows, note)


class Timed(torch.nn.Module):
    """Adds up the time spent in a network, whose noise is larger than all that the guard adds."""

    def __init__(self, net):
        super().__init__()
        self.net, self.seconds = net, 0.0

    def forward(self, image):
        outputs = []
        self.seconds += seconds(lambda: outputs.append(self.net(image)))
        return outputs[0]


def compare(name, net, plain, guarded, rounds, target=None):
    def outside_the_network(job, times):
        before = net.seconds
        times.append(seconds(job) - (net.seconds - before))

    outside = {"plain": [], "guarded": []}
    jobs = {"plain": plain, "guarded": guarded}
    in_turn(jobs, 1)
    times = in_turn({key: partial(outside_the_network, job, outside[key]) for key, job in jobs.items()}, rounds)
    own = (median(outside["guarded"]) - median(outside["plain"])) / median(times["plain"])
    goal = f"at most {target:.0%}: {verdict(own <= target)}" if target else ""
    whole = ratio(times["guarded"], times["plain"]).as_overhead()
    return name, milliseconds(times["plain"]), whole, f"{own:+.2%}", goal
