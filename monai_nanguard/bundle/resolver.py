"""A config resolver that lets a workflow take part as the bundle's objects are built.

Building them ahead of time would change the run: bundles set their seed, start the process group and alter their
networks in the very list of expressions that ends by running the trainer.
"""

from __future__ import annotations

from pydoc import locate
from typing import Any

from monai.bundle import ConfigComponent, ConfigExpression, ConfigItem, ReferenceResolver
from torch.utils.data import Dataset

from monai_nanguard.bundle.guarding import Guarding


class SharedResolver(ReferenceResolver):
    """Resolves a config as MONAI does, and asks `guarding` on the way."""

    def __init__(self, guarding: Guarding) -> None:
        super().__init__()
        self._guarding = guarding

    def add_item(self, item: ConfigItem) -> None:
        if isinstance(item, ConfigComponent):
            item = _Component(item, self._guarding)
        elif isinstance(item, ConfigExpression):
            item = _Expression(item, self._guarding)
        super().add_item(item)


class _Component(ConfigComponent):
    def __init__(self, item: ConfigComponent, guarding: Guarding) -> None:
        super().__init__(item.get_config(), item.get_id(), item.locator)
        self._guarding = guarding

    def instantiate(self, **kwargs: Any) -> object:
        arguments = {**self.resolve_args(), **kwargs}
        if arguments.get("transform") is not None and not self.is_disabled():
            target = self.resolve_module_name()
            kind = locate(target) if isinstance(target, str) else target
            # Before the dataset exists, since some run their transform in the constructor to fill a cache.
            if isinstance(kind, type) and issubclass(kind, Dataset):
                kwargs["transform"] = self._guarding.dataset_transform(kind, arguments)
        return self._guarding.built(self.get_id(), super().instantiate(**kwargs))


class _Expression(ConfigExpression):
    def __init__(self, item: ConfigExpression, guarding: Guarding) -> None:
        super().__init__(item.get_config(), item.get_id(), item.globals)
        self._guarding = guarding

    def evaluate(self, globals: dict[str, Any] | None = None, locals: dict[str, Any] | None = None) -> Any:
        return self._guarding.built(self.get_id(), super().evaluate(globals, locals))

    def __repr__(self) -> str:
        """MONAI's error for an expression that fails quotes this, and should read as it does without a guard."""
        return repr(ConfigExpression(self.get_config()))
