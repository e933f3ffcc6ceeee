import importlib

import pytest
import torch
from monai.losses import DiceLoss
from monai.networks.nets import UNet
from torch import nn
from torch.optim import Adam

from monai_nanguard import NanGuardError, TrainingStopped
from monai_nanguard.lightning import NanGuardCallback
from tests.support import (
    NAN,
    actions,
    assert_identical,
    is_finite,
    make_batches,
    make_net,
    nan_gradient,
    state_of,
    without,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
mse = nn.functional.mse_loss


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def pl(request):
    return importlib.import_module(request.param)


def fit(pl, batches, callbacks, net=None, loss=mse, ruin_at=None, manual=False, ckpt_path=None, fused=False, **options):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = net or make_net(dropout=0.0), not manual

        def on_train_batch_start(self, batch, index):
            if self.trainer.fit_loop.total_batch_idx + 1 == ruin_at:
                self.net[0].bias.data.fill_(NAN)

        def training_step(self, batch, index):
            value = loss(self.net(batch[0]).float(), batch[1])
            self.log("loss", value, on_step=True, on_epoch=True, batch_size=1)
            if manual:
                self.optimizers().zero_grad()
                self.manual_backward(value)
                self.optimizers().step()
            return value

        def validation_step(self, batch, index):
            self.log("val", loss(self.net(batch[0]).float(), batch[1]), batch_size=1)

        def configure_optimizers(self):
            return Adam(self.parameters(), 0.01, fused=fused)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    saves = any(isinstance(callback, pl.callbacks.ModelCheckpoint) for callback in callbacks)
    trainer = pl.Trainer(
        **{"max_epochs": 1, "accelerator": "cpu", **quiet, **options}, callbacks=callbacks, enable_checkpointing=saves
    )
    model, loader = Model(), torch.utils.data.DataLoader
    trainer.fit(model, loader(batches, batch_size=None), loader(batches[-1:], batch_size=None), ckpt_path=ckpt_path)
    return trainer, state_of(model, *trainer.optimizers)


def float16(pl, init_scale=256.0):
    """Lightning turns "16-mixed" into bfloat16 on a CPU, unless it is given the plugin."""
    return [pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=init_scale))]


SETTINGS = {
    "float32": lambda pl: {},
    "bfloat16": lambda pl: {"precision": "bf16-mixed"},
    "float16": lambda pl: {"plugins": float16(pl)},
    "float16, calibrating": lambda pl: {"plugins": float16(pl, 2.0**18)},
    "float16, fused": lambda pl: {"plugins": float16(pl), "fused": True},
    "clipped": lambda pl: {"gradient_clip_val": 0.1},
    "manual": lambda pl: {"manual": True},
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_skipped_batches_leave_no_trace_in_the_state_or_the_logs(pl, setting):
    batches, guard = make_batches(7, {1, 4}), NanGuardCallback()
    trainer, state = fit(pl, batches, [guard], **SETTINGS[setting](pl))
    clean_trainer, expected = fit(pl, without(batches, {1, 4}), [], **SETTINGS[setting](pl))
    assert_identical([state, dict(trainer.callback_metrics)], [expected, dict(clean_trainer.callback_metrics)])
    assert actions(guard) == [(1, "skipped"), (4, "skipped")]


@pytest.mark.parametrize("bad", [4, 5, 6])
def test_a_poisoned_window_is_dropped(pl, bad):
    batches, guard = make_batches(9, {bad}), NanGuardCallback()
    _, state = fit(pl, batches, [guard], accumulate_grad_batches=3)
    assert_identical(state, fit(pl, without(batches, {4, 5, 6}), [], accumulate_grad_batches=3)[1])
    assert actions(guard) == [(bad, "skipped")]


@pytest.mark.parametrize("manual", [False, True])
def test_a_fault_is_explained_and_other_callbacks_see_no_replay(pl, manual):
    class Spy(pl.Callback):
        def on_after_backward(self, trainer, module):
            seen.append("backward")

        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            seen.append(is_finite([outputs["loss"], [p.grad for p in module.parameters()]]))

    batches, guard, seen = make_batches(3), NanGuardCallback(), []
    batches[1][1].zero_()
    trainer, _ = fit(
        pl, batches, [Spy(), guard], loss=lambda p, y: mse(p, y) + (0 if y.any() else nan_gradient(p)), manual=manual
    )
    assert seen == ["backward", True] * 3 and trainer.global_step == 3
    assert (guard.incidents[0].cause, guard.incidents[0].origin.op) == ("unstable_op", "SqrtBackward0")


def test_a_raise_is_survived(pl):
    def loss(pred, label):
        if pred.isnan().any():
            raise ValueError("pred is NaN")
        return mse(pred, label)

    batches = make_batches(4, {2})
    assert_identical(fit(pl, batches, [NanGuardCallback()], loss=loss)[1], fit(pl, without(batches, {2}), [])[1])


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("policy", ["stop", "skip", "rollback"])
def test_no_checkpoint_holds_ruined_weights(pl, policy, raises, tmp_path):
    savers = [
        pl.callbacks.ModelCheckpoint(tmp_path / "steps", every_n_train_steps=1, save_last=True),
        pl.callbacks.ModelCheckpoint(tmp_path / "best", monitor="val"),
    ]
    guard = NanGuardCallback(policy=policy, raise_on_stop=raises)
    try:
        fit(
            pl,
            make_batches(4),
            [*savers, pl.callbacks.EarlyStopping("val"), guard],
            ruin_at=6,
            max_epochs=3,
            min_epochs=3,
        )
    except TrainingStopped:
        assert raises and policy != "rollback"
    else:
        assert not raises or policy == "rollback"

    files = list(tmp_path.rglob("*.ckpt"))
    assert len(files) == 3 and all(is_finite(torch.load(file)["state_dict"]) for file in files)
    assert actions(guard) == [(6, "rolled_back" if policy == "rollback" else "stopped")]
    assert torch.load(tmp_path / "steps" / "last.ckpt")["global_step"] == (12 if policy == "rollback" else 5)


def test_a_stop_on_a_finite_state_is_validated_and_saved(pl, tmp_path):
    guard, saver = NanGuardCallback(policy="stop"), pl.callbacks.ModelCheckpoint(tmp_path, monitor="val")
    trainer, state = fit(pl, make_batches(5, {3}), [saver, guard], max_epochs=4)
    assert guard.stopped and trainer.global_step == 3
    assert_identical(dict(torch.load(saver.best_model_path)["state_dict"]), dict(state[0]))


def test_the_factor_survives_a_resume(pl, tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path)
    fit(pl, make_batches(3), [NanGuardCallback(), saver], ruin_at=2)
    guard = NanGuardCallback()
    fit(pl, make_batches(3), [guard], max_epochs=2, ckpt_path=saver.best_model_path)
    assert (guard.lr_factor, guard.incident_count) == (0.5, 1)
    fit(pl, make_batches(3), [guard])
    assert guard.lr_factor == 1


def test_fsdp_is_refused_by_name(pl):
    trainer = pl.Trainer(accelerator="cpu", logger=False)
    trainer._accelerator_connector.strategy = pl.strategies.FSDPStrategy()  # A Trainer accepts it only with a GPU.
    with pytest.raises(NanGuardError, match="FSDP cannot be guarded"):
        NanGuardCallback().setup(trainer, None, "fit")


def test_a_3d_segmentation_with_amp_border_crops_and_nan_inputs(pl):
    def run(callbacks):
        torch.manual_seed(0)
        images = torch.rand(6, 2, 1, 8, 8, 8)
        images[1, 0, ..., 2:] = 0
        images[2, 1, ..., :2] = NAN
        images[4] *= 1e5
        net = UNet(3, 1, 1, (2, 4), (2,), norm="batch")
        batches = [(image, (image > 0.5).float()) for image in images]
        trainer, state = fit(pl, batches, callbacks, net, DiceLoss(sigmoid=True), plugins=float16(pl))
        return is_finite(state), bool(trainer.callback_metrics["val"].isfinite())

    assert run([]) == (False, False)
    guard = NanGuardCallback()
    assert run([guard]) == (True, True)
    assert [(incident.iteration, incident.cause) for incident in guard.incidents] == [
        (3, "bad_input"),
        (5, "precision"),
    ]


def test_a_bad_first_step_breaks_no_callback(pl):
    class Printer(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            seen.append((index, is_finite(outputs["loss"])))

    seen = []
    fit(pl, make_batches(3, {1}), [Printer(), NanGuardCallback()])
    assert seen == [(1, True), (2, True)]


@pytest.mark.parametrize("raises", [False, True])
def test_a_gan_that_toggles_its_optimizers(pl, raises):
    class Gan(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.nets, self.automatic_optimization = nn.ModuleList([make_net(0), make_net(1)]), False

        def training_step(self, batch, index):
            for net, optimizer in zip(self.nets, self.optimizers(), strict=True):
                self.toggle_optimizer(optimizer)
                pred = net(batch[0])
                fault = index == 1 and net is self.nets[1]
                if fault and raises:
                    raise ValueError("the logits are NaN")
                optimizer.zero_grad()
                self.manual_backward(mse(pred, batch[1]) + (nan_gradient(pred) if fault else 0))
                optimizer.step()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [Adam(net.parameters()) for net in self.nets]

    guard, model = NanGuardCallback(), Gan()
    trainer = pl.Trainer(max_epochs=1, accelerator="cpu", callbacks=[guard], logger=False, enable_checkpointing=False)
    trainer.fit(model, iter(make_batches(3)))
    assert actions(guard) == [(2, "repaired")] and trainer.global_step == 6 - raises
    assert all(parameter.requires_grad for parameter in model.parameters())
