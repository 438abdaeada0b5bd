"""`fieldcut prepare`: encode data once, into a folder that `data.path=` accepts."""

from fieldcut.configs.jobs import PrepareJob
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.run_folder import RunFolder
from fieldcut.pipeline.clicks.dataset import MANIFEST
from fieldcut.pipeline.commands.common import load_data, save_inferred
from fieldcut.pipeline.runtime.world import World


def run(job: PrepareJob, world: World) -> None:
    folder = RunFolder("prepare", job, job.out, world)
    dataset = load_data(job, world)
    with folder.claimed(dataset.key):
        save_inferred(dataset, folder)
        if not folder.has(MANIFEST):
            world.from_leader(lambda: dataset.copy_to(folder.location))
    say(f"Prepared. Train on it with data.path={folder.location}")
