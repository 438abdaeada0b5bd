"""The bytes of a table row. This needs no TorchRec, so that preparing data does not import it."""

BITS = {"FP32": 32, "FP16": 16, "BF16": 16, "INT8": 8, "UINT8": 8, "INT4": 4, "INT2": 2}


def padded_width(width: int) -> int:
    """Fused and quantised tables need a width divisible by 4."""
    return -(-width // 4) * 4


def row_size(width: int, data_type: str) -> int:
    return padded_width(width) * BITS[data_type] // 8
