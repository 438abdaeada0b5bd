"""What a trained expression model does: the expressions that it writes, and how well its modules follow logic."""

import dataclasses
from collections import Counter
from typing import Any

import torch

from fieldcut.models.sequence.architecture import OR, Node
from fieldcut.models.sequence.clauses import Clauses
from fieldcut.models.sequence.laws import violations
from fieldcut.models.sequence.sequence_model import History
from fieldcut.pipeline.data.stream.lanes import Lanes
from fieldcut.pipeline.sequences.batches import WindowBatch, window_batches
from fieldcut.pipeline.sequences.catalogue import every_item, recommend
from fieldcut.pipeline.sequences.network import SequenceNetwork

_ROWS, _EXAMPLES, _EXAMPLE_ITEMS, _SHOWN = 2048, 6, 5, 6


@torch.no_grad()
def inspect_expressions(network: SequenceNetwork, lanes: Lanes) -> dict[str, Any]:
    """Sample expressions for the report, from the leader's share of some held-out rows."""
    network.set_training(False)
    batch = next(window_batches(lanes, ["seen"], _ROWS, stop=_ROWS))
    if isinstance(network.model, Clauses):
        return _inspect_clauses(network, batch)
    history, (targets,) = network.history(batch.history, batch.capacity, batch.targets[:, None])
    return network.world.from_leader(lambda: _inspect(network, batch.history, history, targets[:, 0]))


def _inspect_clauses(network: SequenceNetwork, batch: WindowBatch) -> dict[str, Any]:
    """Sample clauses with their recommendations. Every rank takes part, since the lookups are shared."""
    found, shown = recommend(network, batch.history, batch.capacity, _SHOWN, batch.seen, every_item(network)), []
    ids, lengths = batch.history.cpu().numpy(), (batch.history != 0).sum(1)
    clauses, trees = (found.architecture.places(), found.architecture.trees(lengths)) if len(ids) else ([], [])
    names, recommended = network.names(ids), network.names(found.items.cpu().numpy())
    for row in sorted(range(len(ids)), key=lambda row: abs(int(lengths[row]) - _EXAMPLE_ITEMS))[:_EXAMPLES]:
        count = int(found.scores[row].isfinite().sum())
        written = [["not " * bool(ids[row, place] < 0) + names[row][place] for place in own] for own in clauses[row]]
        example = {"text": trees[row].text(names[row]), "clauses": written, "recommended": recommended[row][:count]}
        shown.append(example | {"because": found.reasons[row, :count].tolist()})
    return network.world.from_leader(
        lambda: {"clauses_per_history": sum(map(len, clauses)) / max(len(ids), 1), "examples": shown}
    )


def _inspect(network: SequenceNetwork, ids: torch.Tensor, history: History, targets: torch.Tensor) -> dict[str, Any]:
    model, lengths, visited = network.model, history.lengths.tolist(), [targets]
    architecture = model.architecture(history, sample=False)
    model.negated_premise(history, architecture, visited)
    trees, names = architecture.trees(history.lengths), network.names(ids.cpu().numpy())
    taken, steps = history.present[:, :-1].flip(1), max(sum(lengths) - len(lengths), 1)
    # Small trees can be read, and different ones show more.
    examples: dict[Node, int] = {}
    for row in sorted(range(len(trees)), key=lambda row: abs(lengths[row] - _EXAMPLE_ITEMS)):
        examples.setdefault(trees[row], row)
    length = lengths[next(iter(examples.values()))]
    alike = Counter(tree for tree, own in zip(trees, lengths, strict=True) if own == length)
    return {
        "or_share": int((architecture.op[taken] == OR).sum()) / steps,
        "not_share": int(architecture.negate[taken].sum()) / (2 * steps),
        "variety": {"items": length, "rows": alike.total(), "expressions": len(alike)},
        "laws": {law: float(value) for law, value in violations(model.child, torch.cat(visited)).items()},
        "examples": [
            {"tree": dataclasses.asdict(tree), "items": names[row], "text": tree.text(names[row])}
            for tree, row in list(examples.items())[:_EXAMPLES]
        ],
    }
