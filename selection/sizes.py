"""The bytes of a table row. This needs no TorchRec, so that preparing data does not import it."""

BITS = {"FP32": 32, "FP16": 16, "BF16": 16, "INT8": 8, "UINT8": 8, "INT4": 4, "INT2": 2}


def padded_width(width: int) -> int:
    """The width that a table is built with. Fused and quantised tables need a width divisible by 4."""
    return -(-width // 4) * 4


def row_size(width: int, data_type: str) -> int:
    """The bytes of one row. A row of integers also has a scale and a bias, of two bytes each."""
    return padded_width(width) * BITS[data_type] // 8 + 4 * (BITS[data_type] <= 8)


def smallest_type(width: int, bits: int) -> str:
    """The data type with the smallest rows among those of at least `bits`. Of two alike, the more exact."""
    allowed = [name for name in ("FP32", "FP16", "INT8") if BITS[name] >= bits]
    return min(allowed, key=lambda name: row_size(width, name))
