"""Generated click data whose useful, redundant and useless fields are known."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import DataSettings
from fieldcut.pipeline.base.cache import Cache

USEFUL = ("ad", "site", "position", "price", "device", "ad_format")
REDUNDANT = {"site_domain": "site", "advertiser": "ad"}
USELESS = ("ip_block", "session", "browser", "latency")
_ROWS = 200_000


def demo_rows(rows: int = _ROWS, seed: int = 0) -> pa.Table:
    """The demo's rows.

    `device` and `ad_format` help only together. `site_domain` renames `site`, and `ad` determines `advertiser`.
    """
    random = np.random.default_rng(seed)
    ad, site, device, ad_format = (random.integers(size, size=rows) for size in (120, 60, 4, 4))
    position, price = random.integers(1, 11, rows), random.lognormal(3, 1, rows).round(2)
    logit = (
        random.normal(0, 0.9, 120)[ad]
        + random.normal(0, 0.8, 60)[site]
        - 0.8 * np.log(position)
        - 0.6 * (np.log(price) - 3)
        + np.where(device % 2 == ad_format % 2, 0.8, -0.8)
    )

    def named(prefix: str, codes: np.ndarray) -> pa.Array:
        return pa.array([f"{prefix}{code}" for code in range(codes.max() + 1)]).take(codes)

    return pa.table(
        {
            "label": (random.logistic(size=rows) < logit).astype(np.int8),
            "ad": named("ad-", ad),
            "advertiser": named("brand-", ad // 20),
            "site": named("site-", site),
            "site_domain": named("www-", random.permutation(60)[site]),
            "position": position,
            "price": price,
            "device": named("device-", device),
            "ad_format": named("format-", ad_format),
            "ip_block": named("ip-", random.integers(5000, size=rows)),
            "session": named("session-", random.integers(12000, size=rows)),
            "browser": named("browser-", random.integers(12, size=rows)),
            "latency": random.gamma(2, 40, rows).round(1),
        }
    )


def demo_settings(settings: DataSettings, cache: Cache) -> DataSettings:
    if settings.label != "label" or settings.pattern:
        raise FieldcutError("No data was given. Add data.path=, or data.train=, data.valid= and data.test=.")
    entry = cache.entry("demo", _ROWS)
    if not entry.exists():
        with cache.building(entry) as folder:
            pq.write_table(demo_rows(), folder / "clicks.parquet")
    return dataclasses.replace(settings, path=str(entry / "clicks.parquet"), valid_share=0.2, test_share=0.3)
