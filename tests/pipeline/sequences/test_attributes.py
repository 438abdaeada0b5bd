"""How the columns of `data.items` become attributes."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

from fieldcut.configs.sequence_settings import LogSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID, Vocabulary
from fieldcut.pipeline.data.sources.files import find_files
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.attributes import read_attributes
from fieldcut.pipeline.sequences.raw_log import RawLog
from tests.helpers import write

NAMES = [f"item-{number}" for number in range(320)]


def attributes_of(folder, columns):
    cache, world = Cache(str(folder / "cache")), World.alone(torch.device("cpu"))
    path = write(folder / "log.parquet", {"user_id": [1] * 320, "item_id": NAMES, "timestamp": range(320)})
    log = RawLog(find_files(str(path), None), LogSettings(), cache, world)
    vocabulary = Vocabulary(pa.table({"value": pa.array(NAMES, pa.large_string()), "count": [1] * 320}))
    pa.csv.write_csv(pa.table({"item_id": NAMES} | columns), folder / "items.csv")
    return read_attributes(find_files(str(folder / "items.csv"), None), log, vocabulary, cache, world)[1][FIRST_ID:]


def test_a_word_among_prices_costs_only_its_own_item_the_price(tmp_path):
    found = attributes_of(tmp_path, {"price": [*(f"{number}.25" for number in range(319)), "on request"]})
    assert found[:, 0].tolist() == [*(1 + np.arange(319) * 16 // 319), 0]


def test_a_column_in_which_no_two_items_agree_is_named(tmp_path, capsys):
    found = attributes_of(tmp_path, {"title": [f"The{name}" for name in NAMES], "size": ["S", "L"] * 160})
    printed = capsys.readouterr().out
    assert found.shape == (320, 1) and "'title'" in printed and "'size'" not in printed
