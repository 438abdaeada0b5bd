"""What every part stands on: the console, storage, the cache and the run folder."""
