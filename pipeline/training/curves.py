"""Training curves for TensorBoard."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fieldcut.pipeline.base.storage import Location

Log = Callable[[int, Mapping[str, float]], None]


@contextmanager
def curves(folder: Location | None) -> Iterator[Log]:
    """Yields `log(step, scalars)`. Curves for an object store arrive when the training ends."""
    if folder is None:
        yield lambda step, scalars: None
        return
    from tensorboard.summary import Writer

    with tempfile.TemporaryDirectory() as staging:
        writer = Writer(staging if folder.scheme else folder.path)

        def log(step: int, scalars: Mapping[str, float]) -> None:
            for tag, value in scalars.items():
                writer.add_scalar(tag, value, step)
            writer.flush()

        try:
            yield log
        finally:
            writer.close()
        for file in Path(staging).iterdir():
            Location.of(file).copy_to(folder / file.name)
