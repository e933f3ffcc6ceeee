"""A config resolver that lets a workflow take part as the bundle's objects are built.

Building them ahead of time would change the run: bundles set their seed, start the process group and alter their
networks in the very list of expressions that ends by running the trainer.
"""

from __future__ import annotations

from pydoc import locate
from typing import Any, Protocol

from monai.bundle import ConfigComponent, ConfigExpression, ConfigItem, ReferenceResolver
from torch.utils.data import Dataset


class Builder(Protocol):
    """Has a say in what a config builds."""

    def dataset_transform(self, kind: type, arguments: dict[str, Any]) -> Any:
        """The `transform` for a dataset of this class, which the config is about to build with these arguments."""

    def built(self, name: str, value: Any) -> Any:
        """What stands for the id `name`, whose component or expression gave `value`."""


class SharedResolver(ReferenceResolver):
    """Resolves a config as MONAI does, and asks `builder` on the way."""

    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self._builder = builder

    def add_item(self, item: ConfigItem) -> None:
        if isinstance(item, ConfigComponent):
            item = _Component(item, self._builder)
        elif isinstance(item, ConfigExpression):
            item = _Expression(item, self._builder)
        super().add_item(item)


class _Component(ConfigComponent):
    def __init__(self, item: ConfigComponent, builder: Builder) -> None:
        super().__init__(item.get_config(), item.get_id(), item.locator)
        self._builder = builder

    def instantiate(self, **kwargs: Any) -> object:
        arguments = {**self.resolve_args(), **kwargs}
        if arguments.get("transform") is not None and not self.is_disabled():
            target = self.resolve_module_name()
            kind = locate(target) if isinstance(target, str) else target
            # Before the dataset exists, since some run their transform in the constructor to fill a cache.
            if isinstance(kind, type) and issubclass(kind, Dataset):
                kwargs["transform"] = self._builder.dataset_transform(kind, arguments)
        return self._builder.built(self.get_id(), super().instantiate(**kwargs))


class _Expression(ConfigExpression):
    def __init__(self, item: ConfigExpression, builder: Builder) -> None:
        super().__init__(item.get_config(), item.get_id(), item.globals)
        self._builder = builder

    def evaluate(self, globals: dict[str, Any] | None = None, locals: dict[str, Any] | None = None) -> Any:
        return self._builder.built(self.get_id(), super().evaluate(globals, locals))

    def __repr__(self) -> str:
        """MONAI's error for an expression that fails quotes this, and should read as it does without a guard."""
        return repr(ConfigExpression(self.get_config()))
