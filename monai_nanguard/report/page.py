"""Renders the HTML pages. They hold no script and load nothing, and every value in them is escaped."""

from __future__ import annotations

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from monai_nanguard import __version__
from monai_nanguard.logs import printable
from monai_nanguard.scan.output import counted


def png_uri(content: bytes) -> str:
    """A PNG file as an address that needs no other file."""
    return "data:image/png;base64," + base64.b64encode(content).decode()


def _as_text(value: Any) -> Any:
    # File names can hold bytes that UTF-8 cannot write, and marks that reverse the text around them.
    return value if isinstance(value, Markup) else printable(str(value).replace("\n", " "))


def render(template: str, **values: Any) -> str:
    """The page that one of the package's templates makes of the values."""
    environment = Environment(
        loader=PackageLoader("monai_nanguard.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(counted=counted, thousands="{:,}".format)
    return environment.get_template(template).render(version=__version__, **values)
