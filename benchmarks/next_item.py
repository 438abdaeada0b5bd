"""Next-item models on the shared logs. Usage: python -m benchmarks.next_item LOG "KEY=VALUE ..." ...

Each argument is one training of `fieldcut manas`. `attributes` in place of a key adds the log's table of items.
"""

import json
import os
import sys
import time
from pathlib import Path

from benchmarks.harness import WORK, WORLD
from fieldcut.configs.compose import compose_job
from fieldcut.pipeline.base.storage import digest
from fieldcut.pipeline.commands import manas


def trained(log, words):
    """The run's folder."""
    folder = Path(os.environ["FIELDCUT_DATA"], log)
    keys = [f"data.items={folder}/items.parquet" if word == "attributes" else word for word in words.split()]
    out = WORK / log / digest(words)
    keys = [f"data.path={folder}/interactions.parquet", "data.order=position", "train.tensorboard=false", *keys]
    manas.run(compose_job("manas", [*keys, f"out={out}"]), WORLD)
    return out


if __name__ == "__main__":
    for words in sys.argv[2:]:
        started = time.perf_counter()
        result = json.loads((trained(sys.argv[1], words) / "result.json").read_text())
        curve = [round(point["full/ndcg@10"], 4) for point in result["training"]["history"]]
        tests = [each["test"]["full"]["ndcg@10"] for each in (result, result["refit"]) if each]
        print(f"{sys.argv[1]} {words}: {time.perf_counter() - started:.0f} s, validation {curve}", end=", ")
        print(f"with counts of weight {result['count_weight']} {result['valid']['full/ndcg@10']:.4f}")
        if result["refit"]:
            print("  Test NDCG@10 {:.4f}, and refitted {:.4f}".format(*tests))
        sys.stdout.flush()
