"""A scenario is a function that puts a fault into a job, with a name and the true origin."""

from collections.abc import Callable
from typing import NamedTuple

# An origin is a pattern for the guilty operation, module, tensor or source line, in any tool's spelling.
BATCH = r"batch\[|batch holds"
GROWTH = r"divergence|spike"


class Scenario(NamedTuple):
    name: str
    origin: str | None
    spoil: Callable


class Scenarios(list):
    def add(self, name, origin=None):
        """A decorator that adds its function to the list."""

        def added(spoil):
            self.append(Scenario(name, origin, spoil))
            return spoil

        return added
