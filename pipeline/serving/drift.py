"""Notice when new rows hold far more nulls or unseen values than training led the model to expect."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from fieldcut.pipeline.data.fields.encode import Bags
from fieldcut.pipeline.data.fields.profile import null_share, unseen
from fieldcut.pipeline.data.fields.schema import Schema

_JUMP = 0.05


def count(bags: Mapping[str, Bags], rows: int, schema: Schema) -> Counter[str]:
    """Counts that add up over any parts of the input."""
    counts = Counter(rows=rows)
    for name, field in bags.items() if rows else ():
        counts[f"null/{name}"] = round(null_share(field, name, schema) * rows)
        if (table := schema.table_of[name]).ids == "vocabulary":
            new = unseen(field, table)
            counts[f"ids/{name}"], counts[f"unseen/{name}"] = len(new), int(new.sum())
    return counts


def jumps(parts: Iterable[Mapping[str, int]], expected: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    counts = sum(map(Counter, parts), Counter[str]())
    found = []
    for name, shares in expected.items():
        for kind, total in (("null", counts["rows"]), ("unseen", counts[f"ids/{name}"])):
            if total and shares[kind] is not None:
                now, before = counts[f"{kind}/{name}"] / total, shares[kind]
                if now - before > _JUMP + 4 * math.sqrt(max(before * (1 - before), 0) / total):
                    found.append({"field": name, "kind": kind, "expected": before, "found": now})
    return found
