"""One module per command. Each has `run(job, world)`, which every rank calls."""
