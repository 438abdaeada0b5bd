"""What a trained expression model does: the expressions that it writes, and how well its modules follow logic."""

import dataclasses
from typing import Any

import torch

from fieldcut.models.sequence.architecture import OR
from fieldcut.models.sequence.laws import violations
from fieldcut.pipeline.data.lanes import Lanes
from fieldcut.pipeline.data.vocabulary import FIRST_ID
from fieldcut.pipeline.logs.batches import window_batches
from fieldcut.pipeline.sequences.network import SequenceNetwork

_ROWS, _EXAMPLES = 2048, 6


@torch.no_grad()
def inspect_expressions(network: SequenceNetwork, lanes: Lanes) -> dict[str, Any]:
    """On the leader's share of some held-out rows."""
    network.set_training(False)
    batch = next(window_batches(lanes, [], _ROWS, network.world.device, stop=_ROWS))
    history, (targets,) = network.history(batch.history, batch.capacity, batch.targets[:, None])

    def inspect() -> dict[str, Any]:
        model, lengths, visited = network.model, history.lengths, [targets[:, 0]]
        architecture = model.architecture(history, sample=False)
        model.negated_premise(history, architecture, visited)
        trees, used = (
            architecture.trees(lengths),
            torch.arange(architecture.op.shape[1]).to(lengths) < lengths[:, None] - 1,
        )
        common = (
            int(lengths.where(lengths > 2, 0).bincount()[1:].argmax() + 1) if lengths.max() > 2 else int(lengths.max())
        )
        alike = [tree for tree, length in zip(trees, lengths.tolist(), strict=True) if length == common]
        # Small trees can be read, and different ones show more.
        order = sorted(range(len(trees)), key=lambda row: abs(int(lengths[row]) - 5))
        examples = list({trees[row]: row for row in reversed(order)}.values())
        examples = sorted(examples, key=order.index)[:_EXAMPLES]
        names = network.vocabulary.entries["value"]
        return {
            "or_share": float((architecture.op == OR)[used].sum() / used.sum().clamp(min=1)),
            "not_share": float(architecture.negate[used].sum() / (2 * used.sum()).clamp(min=1)),
            "variety": {"items": common, "rows": len(alike), "expressions": len(set(alike))},
            "laws": {law: float(value) for law, value in violations(model.child, torch.cat(visited)).items()},
            "examples": [
                {"tree": dataclasses.asdict(trees[row]), "items": items, "text": trees[row].text(items)}
                for row in examples
                if (items := names.take((batch.history[row] - FIRST_ID).clamp(min=0).tolist()).to_pylist())
            ],
        }

    return network.world.from_leader(inspect)
