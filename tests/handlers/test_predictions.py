"""What the network returned is checked, whatever becomes of it, and a non-finite score is never the best."""

import pickle

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator
from ignite.handlers import EarlyStopping
from ignite.metrics import Accuracy, MetricsLambda
from monai.data import MetaTensor
from monai.engines import SupervisedEvaluator
from monai.handlers import CheckpointSaver, EarlyStopHandler
from monai.inferers import sliding_window_inference
from torch import nn
from torch.optim import Adam

from monai_nanguard import NanGuard, finite_score
from monai_nanguard.incidents.files import read_runs
from tests.support import INF, NAN, actions, make_batches, make_net, make_trainer


class Vote(nn.Module):
    def __init__(self, *members):
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, x):
        return torch.stack([member(x).argmax(1) for member in self.members]).mode(0).values


NETWORKS = {
    "plain": lambda net: net,
    "scripted": torch.jit.script,
    "frozen": lambda net: torch.jit.freeze(torch.jit.script(net)),
    "compiled": lambda net: torch.compile(net, backend="eager"),
}


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("hide", [lambda pred: pred.argmax(1), lambda pred: (pred[:, 0] > 0).float()])
def test_an_argmax_or_a_threshold_hides_nothing(kind, hide):
    net, batches = NETWORKS[kind](make_net().eval()), [(x, (y[:, 0] > 0).long()) for x, y in make_batches(3, {2})]
    evaluator = create_supervised_evaluator(net, {"a": Accuracy()}, output_transform=lambda x, y, pred: (hide(pred), y))
    guard = NanGuard(bad_cases="void").attach(evaluator)
    assert evaluator.run(batches).metrics == {}
    assert actions(guard) == [(2, "voided")] and "NaN in the output of Sequential" in str(guard.incidents[0])


def guarded_run(step, batches):
    evaluator = Engine(torch.no_grad()(lambda engine, batch: step(batch[0])))
    guard = NanGuard(bad_cases="void").attach(evaluator)
    evaluator.run(batches)
    return guard


@pytest.mark.parametrize("bad", [1, 3])
def test_nor_does_a_module_that_votes(bad):
    assert actions(guarded_run(Vote(make_net(), make_net(1)).eval(), make_batches(3, {bad}))) == [(bad, "voided")]


def test_a_fault_in_one_window_is_found_and_explained():
    class Root(nn.Conv1d):
        def forward(self, x):
            return super().forward(x.sqrt())

    net, image = Root(1, 2, 1), torch.ones(1, 1, 64)
    image[..., 40] = -1
    guard = guarded_run(lambda x: sliding_window_inference(x, 8, 1, net).argmax(1), [(image,)])
    assert (guard.incidents[0].cause, guard.incidents[0].origin.op) == ("unstable_op", "sqrt")


@pytest.mark.parametrize("value", [-INF, INF, NAN])
def test_only_minus_inf_may_mask_a_logit(value):
    class Masked(nn.Linear):
        def forward(self, x):
            return super().forward(x).index_fill(1, torch.tensor([0]), value)

    assert guarded_run(Masked(4, 3), make_batches(2)).incident_count == (value != -INF)


def test_minus_inf_from_the_input_is_no_mask():
    net, image = nn.Conv1d(1, 1, 1), torch.ones(1, 1, 4)
    net.weight.data.fill_(1)
    image[..., 0] = -INF
    assert actions(guarded_run(net, [(image,)])) == [(1, "voided")]


def test_a_network_under_vmap_is_left_alone():
    net = nn.Linear(4, 2)
    assert guarded_run(lambda x: torch.vmap(net)(x), make_batches(2)).incident_count == 0


def test_nothing_is_left_on_the_network_or_on_torch():
    net, call = make_net().eval(), nn.Module.__call__
    before = pickle.dumps(net)
    guarded_run(net, make_batches(3, {3}))
    assert len(pickle.dumps(net)) == len(before) and nn.Module.__call__ is call


@pytest.mark.parametrize("kind", ["wrapped", "in place", "function"])
def test_a_compiled_network_is_not_compiled_again(kind):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Broken(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            torch._dynamo.graph_break()
            return self[1](x)

    torch.compiler.reset()
    graphs, net, batches = [], Broken(make_net().eval(), nn.Linear(1, 2)), make_batches(3)
    if kind == "in place":
        net.compile(backend=backend)
    step = net if kind == "in place" else torch.compile(net if kind == "wrapped" else lambda x: net(x), backend=backend)
    with torch.no_grad():
        step(batches[0][0])
    count = len(graphs)
    for _ in range(2):
        guarded_run(step, batches)
    assert len(graphs) == count > 0


@pytest.mark.parametrize("windows", [False, True])
def test_a_validation_needs_no_more_memory_and_no_read_for_each_window(windows, standin, device):
    def cost(guarded):
        net = nn.Conv2d(1, 14, 1).to(device).eval()
        inferer = (lambda x, net: sliding_window_inference(x, 16, 1, net)) if windows else None
        data = [{"image": MetaTensor(torch.rand(1, 1, 64, 64))} for _ in range(3)]
        guards = [NanGuard(bad_cases="exclude")] * guarded
        evaluator = SupervisedEvaluator(device, data, net, inferer=inferer, val_handlers=guards)
        standin.reset()
        base = standin.used
        evaluator.run()
        return standin.peak - base, standin.reads, standin.read_bytes

    (peak, reads, size), (guarded_peak, guarded_reads, guarded_size) = cost(False), cost(True)
    assert guarded_peak <= 1.02 * peak and guarded_reads - reads <= 3 * 3 and guarded_size - size < 1000


def test_a_plain_evaluator_holds_no_earlier_output(standin, device):
    def peak(guarded):
        net = nn.Conv2d(1, 14, 1).to(device).eval()
        evaluator = Engine(torch.no_grad()(lambda engine, image: {"pred": net(image.to(device))}))
        guarded and NanGuard().attach(evaluator)
        standin.reset()
        base = standin.used
        evaluator.run(torch.rand(4, 1, 1, 64, 64))
        return standin.peak - base

    assert peak(True) <= 1.02 * peak(False)


def test_a_hidden_nan_is_excluded_on_the_device(device):
    net, batches = make_net(device=device).eval(), make_batches(3, {2}, device=device)
    evaluator = Engine(torch.no_grad()(lambda engine, batch: net(batch[0]).argmax(1)))
    guard = NanGuard(bad_cases="exclude").attach(evaluator)
    assert evaluator.run(batches).metrics == {"nanguard_excluded": 1} and actions(guard) == [(2, "excluded")]


def scoring(scores, handlers):
    values = iter(scores)
    data = [{"image": x, "label": y} for x, y in make_batches(1)]
    metric = {"score": MetricsLambda(lambda: next(values))}
    return SupervisedEvaluator("cpu", data, make_net(), key_val_metric=metric, val_handlers=handlers)


@pytest.mark.parametrize("bad", [NAN, INF])
@pytest.mark.parametrize("guarded_from", [1, 2])
def test_a_non_finite_key_metric_is_never_the_best(bad, guarded_from, tmp_path):
    trainer = Engine(lambda engine, batch: None)
    stopper = EarlyStopHandler(2, lambda engine: engine.state.metrics["score"], trainer)
    saver = CheckpointSaver(tmp_path, {"net": make_net()}, save_key_metric=True)
    evaluator = scoring([bad, 0.5, bad, 0.7, bad, 0.6], [saver, stopper])
    for epoch in range(1, 7):
        if epoch == guarded_from:
            NanGuard().attach(evaluator)
        evaluator.run(epoch)
    assert [file.name for file in tmp_path.iterdir()] == ["net_key_metric=0.7000.pt"]
    assert (evaluator.state.best_metric, evaluator.state.best_metric_epoch) == (0.7, 4)
    assert (stopper._handler.best_score, trainer.should_terminate) == (0.7, False)


def test_finite_score_still_counts_as_no_improvement():
    trainer, evaluator = Engine(lambda engine, batch: None), scoring([0.5, NAN], [NanGuard()])
    stopper = EarlyStopping(1, finite_score(lambda engine: engine.state.metrics["score"]), trainer)
    evaluator.add_event_handler(Events.COMPLETED, stopper)
    evaluator.run(1), evaluator.run(2)
    assert trainer.should_terminate


@pytest.mark.parametrize("place", ["validation", "lone validation", "handler", "loader"])
def test_the_records_say_what_a_run_died_of(place, tmp_path):
    def die(*_):
        raise RuntimeError("the detector found no anchors")

    net, guard = make_net(), NanGuard(output_dir=tmp_path)
    trainer, evaluator = make_trainer(net, Adam(net.parameters())), Engine(die)
    guard.attach(trainer).attach(evaluator, role="evaluator")
    handler = die if place == "handler" else lambda: evaluator.run(make_batches(1))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, handler)
    data = (batch if i < 2 else die() for i, batch in enumerate(make_batches(3))) if place == "loader" else None
    with pytest.raises(RuntimeError, match="no anchors"):
        (evaluator if place == "lone validation" else trainer).run(data or make_batches(2))
    assert [run.tally.died_of for run in read_runs(tmp_path)] == ["RuntimeError: the detector found no anchors"]


def test_a_detector_that_raises_on_a_damaged_case_costs_that_case():
    class Detector(nn.Linear):
        def forward(self, images):
            if not images.isfinite().all():
                raise ValueError("cls_logits is NaN or Inf.")
            return [{"boxes": box} for box in super().forward(images)]

    net = Detector(4, 4).eval()
    evaluator = Engine(lambda engine, batch: net(torch.stack([sample["image"] for sample in batch])))
    guard = NanGuard(bad_cases="exclude").attach(evaluator)
    state = evaluator.run([[{"image": image} for image in images] for images, _ in make_batches(2, {2})])
    assert len(state.output) == 5 and actions(guard) == [(2, "excluded")]


def test_an_output_of_nothing_but_minus_inf_is_traced_to_its_operator():
    class LogOfZero(nn.Linear):
        def forward(self, x):
            return super().forward(x).mul(0).log()

    net = LogOfZero(4, 3)
    (incident,) = guarded_run(lambda x: net(x).argmax(1), make_batches(1)).incidents
    assert (incident.cause, incident.origin.op) == ("unstable_op", "log")
