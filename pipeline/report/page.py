"""`report.html`: one file, with no script, drawn from `result.json` alone."""

from collections.abc import Mapping
from typing import Any

import jinja2

from fieldcut.pipeline.report import words
from fieldcut.pipeline.storage import Location


def write_page(result: Mapping[str, Any], location: Location) -> None:
    # Only the rank that writes the page pays for importing matplotlib.
    from fieldcut.pipeline.report.charts import draw_charts

    loader = jinja2.PackageLoader("fieldcut.pipeline.report", ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = templates.get_template("report.html.jinja").render(result=result, charts=draw_charts(result), words=words)
    location.write_bytes(page.encode())
