"""All the tables on one device, in the fused FBGEMM module that TorchRec's sharding would put there.

One rank has nothing to exchange. Without the exchange, a lookup takes a fifth less time and can be captured.
"""

import functools
import itertools
from collections.abc import Sequence

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen
from torchrec.modules.embedding_configs import EmbeddingBagConfig, data_type_to_sparse_type
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor


class WholeTables:
    """A module for each data type."""

    def __init__(
        self, configs: Sequence[EmbeddingBagConfig], device: torch.device, learning_rate: float, eps: float
    ) -> None:
        self._names = [config.name for config in configs]
        kinds = dict.fromkeys(config.data_type for config in configs)
        groups = [[config for config in configs if config.data_type == kind] for kind in kinds]
        self._groups = [_Group(group, device, learning_rate, eps) for group in groups]
        self._widths = {c.name: c.embedding_dim * len(c.feature_names) for group in groups for c in group}

    def __call__(self, features: KeyedJaggedTensor) -> torch.Tensor:
        """The pooled embeddings, [rows, sum of widths], in the order of the configs."""
        first, *others = (group(features) for group in self._groups)
        if not others:
            return first
        parts = dict(zip(self._widths, torch.cat([first, *others], 1).split([*self._widths.values()], 1), strict=True))
        return torch.cat([parts[name] for name in self._names], 1)

    def weights(self) -> dict[str, torch.Tensor]:
        found = {name: weights for group in self._groups for name, weights in group.weights().items()}
        return {name: found[name] for name in self._names}

    def summed_squares(self) -> dict[str, torch.Tensor]:
        return {name: state for group in self._groups for name, state in group.summed_squares().items()}


class _Group:
    """The tables of one data type.

    Every id must lie within its table. Encoding sees to that, so the kernel does not check it again.
    """

    def __init__(
        self, configs: Sequence[EmbeddingBagConfig], device: torch.device, learning_rate: float, eps: float
    ) -> None:
        on_gpu = device.type == "cuda"
        place = (
            (EmbeddingLocation.DEVICE, ComputeDevice.CUDA) if on_gpu else (EmbeddingLocation.HOST, ComputeDevice.CPU)
        )
        self._names, self._fields = [c.name for c in configs], tuple(name for c in configs for name in c.feature_names)
        self._module = SplitTableBatchedEmbeddingBagsCodegen(
            [(config.num_embeddings, config.embedding_dim, *place) for config in configs],
            [number for number, config in enumerate(configs) for _ in config.feature_names],
            weights_precision=data_type_to_sparse_type(configs[0].data_type),
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=learning_rate,
            eps=eps,
            bounds_check_mode=BoundsCheckMode.NONE,
            device=torch.device("cuda", torch.cuda.current_device()) if on_gpu and device.index is None else device,
        )

    def __call__(self, features: KeyedJaggedTensor) -> torch.Tensor:
        ids, weights, lengths = features.values(), features.weights_or_none(), features.lengths()
        if (spans := _spans(tuple(features.keys()), self._fields)) != [(0, len(features.keys()))]:
            edges, rows = [0, *itertools.accumulate(features.length_per_key())], features.stride()
            lengths = torch.cat([lengths[first * rows : end * rows] for first, end in spans])
            ids, weights = (
                None if each is None else torch.cat([each[edges[first] : edges[end]] for first, end in spans])
                for each in (ids, weights)
            )
        module, offsets = self._module, torch.ops.fbgemm.asynchronous_complete_cumsum(lengths).long()
        if torch.is_grad_enabled() or not ids.is_cpu:
            return module(ids, offsets, weights)
        # For one row, the module's own bookkeeping takes several times as long as this, its kernel.
        layout = module.weights_host, module.weights_offsets, module.D_offsets, module.total_D, module.hash_size_cumsum
        pooling = int(module.pooling_mode), weights
        return torch.ops.fbgemm.split_embedding_codegen_forward_cpu(
            *layout, ids, offsets, *pooling, module.output_dtype
        )

    def weights(self) -> dict[str, torch.Tensor]:
        return dict(zip(self._names, self._module.split_embedding_weights(), strict=True))

    def summed_squares(self) -> dict[str, torch.Tensor]:
        return {name: state for name, (state,) in zip(self._names, self._module.split_optimizer_states(), strict=True)}


@functools.lru_cache(64)
def _spans(given: tuple[str, ...], wanted: tuple[str, ...]) -> list[tuple[int, int]]:
    """The stretches of the given fields that make up the wanted ones. Wide tables want every field a second time."""
    places, spans = {name: place for place, name in enumerate(given)}, list[tuple[int, int]]()
    for place in map(places.__getitem__, wanted):
        spans.append((spans.pop()[0] if spans and spans[-1][1] == place else place, place + 1))
    return spans
