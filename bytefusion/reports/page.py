"""Self-contained HTML pages. Every value is escaped, and nothing is fetched."""

from __future__ import annotations

import base64
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL.Image import Image

from bytefusion import __version__
from bytefusion.reports.png import encoded
from bytefusion.reports.text import shorten_paths


def render(template: str, **values: object) -> str:
    environment = Environment(
        loader=PackageLoader("bytefusion.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_url"] = _data_url
    environment.filters["shorten_paths"] = lambda text: shorten_paths(text, Path.cwd())
    return environment.get_template(template).render(version=__version__, **values)


def _data_url(image: Image) -> str:
    return f"data:image/png;base64,{base64.b64encode(encoded(image, compress_level=3)).decode()}"
