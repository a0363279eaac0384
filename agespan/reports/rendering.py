"""Render Jinja templates. Every value in an HTML template is escaped."""

from typing import Any

import jinja2

from agespan.common.storage.files import write_bytes
from agespan.common.storage.paths import StoragePath

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("agespan.reports"),
    autoescape=jinja2.select_autoescape(),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def write_template(path: StoragePath, template: str, **values: Any) -> None:
    write_bytes(path, render_template(template, **values).encode())


def render_template(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)
