"""Finds the narrowest cure under which a bad step is finite, by replaying the step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

import torch
from torch import nn

from monai_nanguard import torch_compat
from monai_nanguard.cures.applied import AppliedCures
from monai_nanguard.cures.cure import GRADIENT, PRECISION, Cure
from monai_nanguard.explain import advice
from monai_nanguard.explain.experiments import Experiments
from monai_nanguard.explain.hidden_overflow import Overflows
from monai_nanguard.explain.places import Places
from monai_nanguard.explain.precision import has_half_weights
from monai_nanguard.explain.provenance import Blame
from monai_nanguard.explain.replay import Replay, ReplayableStep
from monai_nanguard.explain.sandbox import WouldCommunicate
from monai_nanguard.incidents.records import Origin
from monai_nanguard.step.result import StepResult

_MOST_OPERATORS = 4


class CureSearch:
    """Tries cures on one bad step, each together with those that the run has already.

    Args:
        applied: The run's cures. They are as before when `find` returns.
    """

    def __init__(self, result: StepResult, again: ReplayableStep, applied: AppliedCures) -> None:
        self._result, self._applied, self._networks = result, applied, result.start.parts.networks
        self._before = list(applied.cures)
        self._again = again

    def find(self, is_overflow: bool) -> Cure | None:
        """`is_overflow` says that the step is known to be finite in float32."""
        try:
            experiments = self._experiments()
            if experiments.replay() is not False:
                return None
            blame, has_autocast = experiments.blame, any(name.endswith(" float16") for name in experiments.autocast)
            cure = self._for_overflow(blame) if is_overflow and has_autocast else None
            return cure or self._for_gradient(blame)
        finally:
            self._applied.use(self._before, self._networks)

    def _replay(self, cure: Cure | None = None) -> Replay:
        self._applied.use([*self._before, *filter(None, [cure])], self._networks)
        return Replay(self._result, self._applied.replaying(self._again, self._result.start.parts))

    def _experiments(self, cure: Cure | None = None) -> Experiments:
        assert self._result.fault is not None
        return Experiments(self._replay(cure), self._networks, self._result.fault.traits)

    def _for_gradient(self, blame: Blame | None) -> Cure | None:
        """Cure one operator after another, for as long as each has failed at a singular point in the backward pass."""
        found: list[Blame] = []
        while blame and blame.kind == "singular" and blame.origin.phase == "backward" and len(found) < _MOST_OPERATORS:
            if torch_compat.FUSED_NODE in blame.origin.op:  # At the end of that node, a NaN has already spread.
                return None
            found.append(blame)
            cure = Cure(
                GRADIENT,
                where=" and ".join(dict.fromkeys(_operator_in_words(one.origin) for one in found)),
                edit=" ".join(dict.fromkeys(map(advice.for_operator, found))),
                operators=tuple(one.origin.op for one in found),
                uncompiled=any(one.is_compiled or self._is_scripted(one.origin) for one in found),
            )
            if (experiments := self._experiments(cure)).replay():
                return cure
            blame = experiments.blame
        return None

    def _is_scripted(self, origin: Origin) -> bool:
        return isinstance(advice.module_of(origin, self._networks), torch.jit.ScriptModule)

    def _for_overflow(self, blame: Blame | None) -> Cure | None:
        """An Inf can also end in a finite and wrong loss, so a cure that leaves no overflow at all comes first."""
        merely_finite = None
        for cure in _wider_and_wider(blame.origin if blame else None, self._networks):
            cure = replace(cure, uncompiled=bool(blame and blame.is_compiled))
            mode = Overflows(Places(self._networks))
            with suppress(Exception, WouldCommunicate):  # The code around a module may not take float32 from it.
                if not self._replay(cure)(self._result.batch, nullcontext(), mode):
                    if mode.origin is None:
                        return cure
                    merely_finite = cure
        return merely_finite


def _wider_and_wider(origin: Origin | None, networks: Sequence[nn.Module]) -> Iterator[Cure]:
    """The module of the origin, each module around that one, and then the loss too. Half weights that train stay."""
    networks = [network for network in networks if next(network.parameters(), None) is not None]
    if has_half_weights(networks, only_trained=True):
        return
    name, has_module = origin.module if origin else None, False
    for network in networks if name is not None else ():
        modules, parts = dict(network.named_modules()), name.split(".") if name else []
        for outer in (".".join(parts[:end]) for end in range(len(parts), -1, -1)) if name in modules else ():
            kind, has_module = torch_compat.class_name(modules[outer]), True
            where = f"module '{outer}'" if outer else f"the network {kind}"
            yield Cure(PRECISION, where, advice.in_float32(where), modules=((outer, kind),))
    if not has_module or (origin and advice.is_in_loss(origin, networks)):
        yield Cure(PRECISION, "the loss", advice.LOSS_IN_FLOAT32, with_loss=True)
    roots = tuple(dict.fromkeys(("", torch_compat.class_name(network)) for network in networks))
    yield Cure(PRECISION, "the whole step", advice.NO_FLOAT16, modules=roots, with_loss=True)


def _operator_in_words(origin: Origin) -> str:
    place = f" at {origin.source}" if origin.source else f" in module '{origin.module}'" if origin.module else ""
    return f"{origin.op.partition('Backward')[0].lower()}{place}"
