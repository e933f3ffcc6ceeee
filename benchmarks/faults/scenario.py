"""A scenario is a function that puts a fault into a job, with a name and the true origin."""

from collections.abc import Callable
from typing import NamedTuple

# An origin is a pattern of names from the user's code or from torch: the operation, module, tensor, key or source line
# at fault. Growth has no such name, so there every word that any of the tools has for it counts.
IMAGE, LABEL = (f"[\"']{key}[\"']" for key in ("image", "label"))  # The key, not a variable of that name.
GROWTH = r"(?i)diverg|spike|explo|collapse|drift|gr[eo]w|jump|learning.rate|\blr\b"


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
