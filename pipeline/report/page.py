"""`report.html`: one file, with no script, drawn from `result.json` alone.

Charts are imported late, so that only the rank that writes the page pays for matplotlib.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jinja2

from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.report import words


def write_page(result: Mapping[str, Any], location: Location) -> None:
    from fieldcut.pipeline.report.charts import draw_charts

    _write("report.html.jinja", location, result=result, charts=draw_charts(result))


def write_study_page(result: Mapping[str, Any], location: Location) -> None:
    from fieldcut.pipeline.report.study_charts import draw_chart

    pictures = {
        name: [(chart["title"], draw_chart(chart)) for chart in study["charts"]]
        for name, study in result["studies"].items()
    }
    _write("study.html.jinja", location, title="Studies", studies=result["studies"], pictures=pictures)


def write_sequence_page(result: Mapping[str, Any], location: Location) -> None:
    from fieldcut.pipeline.report.sequences import sequence_findings
    from fieldcut.pipeline.report.study_charts import draw_chart
    from fieldcut.pipeline.report.trees import draw_example

    findings = dataclasses.asdict(sequence_findings(result))
    pictures = {"model": [(chart["title"], draw_chart(chart)) for chart in findings["charts"]]}
    examples = result.get("expressions", {}).get("examples", [])
    trees = [(example["text"], draw_example(example)) for example in examples]
    content = {"studies": {"model": {**result, **findings}}, "pictures": pictures, "trees": trees}
    _write("study.html.jinja", location, title="Next-item model", **content)


def _write(template: str, location: Location, **content: Any) -> None:
    loader = jinja2.PackageLoader("fieldcut.pipeline.report", ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    location.write_bytes(templates.get_template(template).render(words=words, **content).encode())
