"""The embedding collections of a user's model, sharded or not, and their table configs."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection

POOLED = (EmbeddingBagCollection, ShardedEmbeddingBagCollection)
_SEQUENCES = (EmbeddingCollection, ShardedEmbeddingCollection)


def unwrapped(model: nn.Module) -> Any:
    return model.module if isinstance(model, DistributedModelParallel | DistributedDataParallel) else model


def collections_of(model: nn.Module) -> dict[str, Any]:
    """A model's embedding collections, by their paths within the user's own module."""
    return {path: each for path, each in unwrapped(model).named_modules() if isinstance(each, POOLED + _SEQUENCES)}


def configs_of(collection: Any) -> list[Any]:
    """A collection's table configs. Sharded collections have no public way to ask."""
    return list(collection._embedding_bag_configs if isinstance(collection, POOLED) else collection._embedding_configs)
