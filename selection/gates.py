"""Gates on pooled embeddings, tied to fields by name, and the noise that drives them."""

import zlib
from collections.abc import Sequence

import torch
from torchrec.sparse.jagged_tensor import KeyedTensor


class FieldGates:
    """Multiplies each field's pooled embeddings by its gate, wherever they lie in the pooled tensor."""

    def __init__(self, fields: Sequence[str]) -> None:
        self.index = {name: position for position, name in enumerate(fields)}
        self._owners: dict[tuple[tuple[str, ...], tuple[int, ...]], torch.Tensor] = {}

    def __call__(self, pooled: KeyedTensor, gates: torch.Tensor) -> KeyedTensor:
        """The gated embeddings.

        `gates` is [rows, fields] or [1, fields], in the order of the fields given at construction.
        """
        values, widths = pooled.values(), pooled.length_per_key()
        if len(set(widths)) > 1:
            return with_values(pooled, values * self.per_column(pooled, gates.to(values.dtype)))
        scales = gates.index_select(1, self._owners_of(pooled, [1] * len(widths))).to(values.dtype)
        return with_values(pooled, (values.unflatten(1, (len(widths), widths[0])) * scales.unsqueeze(2)).flatten(1))

    def per_column(self, pooled: KeyedTensor, per_field: torch.Tensor) -> torch.Tensor:
        """Values of [rows, fields] spread out over the columns that each field has in the pooled tensor."""
        return per_field.index_select(1, self._owners_of(pooled, pooled.length_per_key()))

    def per_field(self, pooled: KeyedTensor, per_column: torch.Tensor) -> torch.Tensor:
        """Values of [rows, columns] added up by field."""
        owners = self.per_column(pooled, torch.arange(len(self.index), device=per_column.device)[None])[0]
        return per_column.new_zeros(len(per_column), len(self.index)).index_add_(1, owners, per_column)

    def owners(self, pooled: KeyedTensor) -> list[str]:
        """The field of each key. TorchRec writes FIELD@TABLE when a field is looked up in several tables."""
        return [key if key in self.index else key.rpartition("@")[0] for key in pooled.keys()]  # noqa: SIM118

    def _owners_of(self, pooled: KeyedTensor, repeats: Sequence[int]) -> torch.Tensor:
        """The number of each key's field, repeated. It is kept, since a replayed step cannot make it of a list."""
        key = tuple(pooled.keys()), tuple(repeats)
        if key not in self._owners:
            owners = [
                self.index[name] for name, count in zip(self.owners(pooled), repeats, strict=True) for _ in range(count)
            ]
            self._owners[key] = torch.tensor(owners, device=pooled.values().device)
        return self._owners[key]


def with_values(pooled: KeyedTensor, values: torch.Tensor) -> KeyedTensor:
    return KeyedTensor(keys=pooled.keys(), length_per_key=pooled.length_per_key(), values=values)


def name_keys(names: Sequence[str]) -> torch.Tensor:
    return torch.tensor([zlib.crc32(name.encode()) for name in names])


def keyed_uniform(row_keys: torch.Tensor, column_keys: torch.Tensor, draw: torch.Tensor | int) -> torch.Tensor:
    """[rows, columns] uniform noise in (0, 1) that depends on the keys and not on their positions.

    A row therefore gets the same gates on whichever rank it lands.
    """
    rows = mix_keys(
        row_keys + mix_keys(torch.as_tensor(draw, device=row_keys.device) if isinstance(draw, int) else draw)
    )
    bits = mix_keys(rows.unsqueeze(1) + mix_keys(column_keys))
    return ((bits & 0x7FFFFF).float() + 0.5) / 2**23


def mix_keys(keys: torch.Tensor) -> torch.Tensor:
    keys = (keys ^ (keys >> 31)) * 0x2545F4914F6CDD1D
    keys = (keys ^ (keys >> 29)) * 0x5851F42D4C957F2D
    return keys ^ (keys >> 32)
