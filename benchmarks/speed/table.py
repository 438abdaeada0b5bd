"""The kinds of row that a job gives, and their medians as Markdown."""

import statistics
from dataclasses import astuple, dataclass

from benchmarks.speed.runs import Run


@dataclass(frozen=True)
class Comparison:
    """`runs` are fieldcut's and then the peer's."""

    job: str
    rows: int
    peer: str
    runs: tuple[Run, Run]

    heading = ("Job", "Rows", "Peer", "Seconds", "Ratio", "Training rows/s", "Ratio", "Peak MiB", "Quality")

    def cells(self, passes):
        runs = ours, theirs = _median_runs(passes)
        steps = f"{ours.rows_per_second / theirs.rows_per_second:.1f}x" if theirs.rows_per_second else ""
        seconds = _joined(runs, "seconds", ".1f"), f"{theirs.seconds / ours.seconds:.1f}x"
        rest = _joined(runs, "rows_per_second", ",.0f"), steps, _joined(runs, "peak", ",.0f")
        return self.job, f"{self.rows:,}", self.peer, *seconds, *rest, _joined(runs, "quality", ".4f")


@dataclass(frozen=True)
class ByInterface:
    """`runs` are one job's through the command line, TorchX and Python."""

    job: str
    runs: tuple[Run, Run, Run]

    heading = ("Job", "Command line", "TorchX", "Python", "Peak MiB")

    def cells(self, passes):
        runs = _median_runs(passes)
        return self.job, *(f"{run.seconds:.1f} s" for run in runs), _joined(runs, "peak", ",.0f")


@dataclass(frozen=True)
class Figure:
    """One number, which `form` formats."""

    job: str
    value: float
    form: str = "{:.2f}x"

    heading = ("Job", "Measured")

    def cells(self, passes):
        return self.job, self.form.format(statistics.median(each.value for each in passes))


def show_medians(passes):
    """Each pass is a list of the same rows."""
    heading = None
    for of_passes in zip(*passes, strict=True):
        if heading != (heading := of_passes[0].heading):
            print(f"\n| {' | '.join(heading)} |\n{'|---' * len(heading)}|")
        print(f"| {' | '.join(of_passes[0].cells(of_passes))} |", flush=True)


def _median_runs(passes):
    def median(runs):
        return Run(*(None if None in own else statistics.median(own) for own in zip(*map(astuple, runs), strict=True)))

    return [median(runs) for runs in zip(*(each.runs for each in passes), strict=True)]


def _joined(runs, key, form):
    values = [getattr(run, key) for run in runs]
    return "" if None in values else " / ".join(format(value, form) for value in values)
