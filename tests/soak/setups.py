"""Draws the user's side of a run: the model, the optimizer, the loop and the guard's options."""

import random
from dataclasses import dataclass, field, fields, replace

from tests.soak.adapters import ADAPTERS
from tests.soak.job import FUSED, NORMS, OPTIMIZERS, SCHEDULERS


def option(weights):
    """The values to draw from, with their weights. The first is the plainest, and the default."""
    return field(default=next(iter(weights)), metadata={"weights": weights})


def flag(percent):
    return option({False: 100 - percent, True: percent})


@dataclass(frozen=True)
class Setup:
    adapter: str = option({name: adapter.weight for name, adapter in ADAPTERS.items()})
    # The model.
    norm: str = option({name: 4 if name == "batch" else 1 for name in NORMS})
    dropout: bool = flag(25)
    checkpointing: str = option({"none": 10, "non_reentrant": 1, "reentrant": 1})
    compile: str = option({"none": 400, "eager": 3, "aot_eager": 1})
    # The update.
    optimizer: str = option(dict.fromkeys(OPTIMIZERS, 1))
    fused: bool = flag(50)
    second_optimizer: str = option({"none": 8, "head": 1, "sparse": 1})
    scaler: bool = flag(40)
    clip: bool = flag(20)
    scheduler: str = option({"none": 3, **dict.fromkeys(SCHEDULERS, 1)})
    ema: bool = flag(20)
    schedule_outside: bool = flag(40)  # The scheduler and the EMA move after the guarded step, if it was good.
    # Accumulation.
    window: int = option({1: 6, 2: 3, 3: 2, 4: 1})
    short_window: bool = flag(40)  # Each epoch ends with a shorter one.
    zero_after: bool = flag(50)  # `zero_grad` follows the update, instead of opening the window.
    zero_network: bool = flag(30)  # `network.zero_grad`, not the optimizer's.
    keep_zeros: bool = flag(30)  # `set_to_none=False`
    accelerate: bool = flag(10)
    # The step's own ways.
    early_return: bool = flag(20)  # It returns before `backward` if the loss is not finite.
    pauses: bool = flag(25)  # Some steps do nothing, and some only the forward pass.
    ends_in_error: bool = flag(10)  # A last batch lacks its image, and has a NaN label.
    # The guard.
    policy: str = option({"rollback": 3, "skip": 1})
    snapshot_every: int = option({100: 2, 3: 1})
    explain: bool = option({True: 3, False: 1})
    named: bool = flag(30)  # The guard is given the network, optimizers and scaler, instead of finding them.
    device: str = option({"cpu": 1})  # Never drawn, and chosen on the command line.

    def changes(self):
        """The options that differ from the plainest set-up."""
        return {
            item.name: getattr(self, item.name) for item in fields(self) if getattr(self, item.name) != item.default
        }

    def without(self, *names):
        return replace(self, **{name: getattr(Setup, name) for name in names})

    def __str__(self):
        return ", ".join(f"{name}={value}" for name, value in {"adapter": self.adapter, **self.changes()}.items())


def draw_setup(seed, **fixed):
    generator, values = random.Random(f"setup {seed}"), {}
    for item in fields(Setup):
        weights = item.metadata["weights"]
        (values[item.name],) = generator.choices(list(weights), list(weights.values()))
    return made_consistent(Setup(**{**values, **fixed}))


def made_consistent(setup):
    """Take out the options that the adapter lacks, or that mean nothing beside the others."""
    adapter = ADAPTERS[setup.adapter]
    setup = replace(setup.without(*adapter.lacks), **adapter.always)
    if setup.accelerate:  # It has no scaler on a CPU, and learns of an epoch's end only from a loader that reads ahead.
        setup = setup.without("scaler", "short_window", "zero_network", "second_optimizer", "pauses")
        setup = replace(setup, zero_after=True)
    if setup.optimizer not in FUSED or (setup.optimizer, setup.device) == ("adagrad", "cuda"):
        setup = setup.without("fused")
    if setup.compile != "none":
        setup = setup.without("checkpointing")
    if setup.scheduler == "none" and not setup.ema and "schedule_outside" not in adapter.always:
        setup = setup.without("schedule_outside")
    return setup.without("short_window" if setup.window == 1 else "pauses")
