"""The ways to split a history into clauses. Each item follows a newer one into its clause, or opens a clause."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from fieldcut.models.sequence.architecture import Node
from fieldcut.models.sequence.sequence_model import History

MOST_CLAUSES = 3
# An item whose cosine with every newer one is under this opens a clause.
_SIMILAR, _UNUSABLE = 0.3, -1e4


@dataclass(frozen=True)
class Split:
    """How each history is split into clauses.

    `members`, [rows, clauses, n], marks each clause's items. Clauses go by their newest item, newest first.

    The rest are [rows, n]. `numbers` count each item's clause from 1, and `heads` is the place of its newest item.
    `negated` marks the items under a NOT.
    """

    members: torch.Tensor
    numbers: torch.Tensor
    heads: torch.Tensor
    negated: torch.Tensor | None

    @classmethod
    def of(cls, history: History, parents: torch.Tensor, wants_to_open: torch.Tensor, most: int) -> "Split":
        """Build a split from each item's choice.

        `parents` are the places of newer items. Of those that want to, the newest `most` open a clause.
        """
        present, places = history.present, torch.arange(parents.shape[1], device=parents.device)
        wanted = (wants_to_open | (places == len(places) - 1)) & present
        numbers = wanted.flip(1).cumsum(1).flip(1)
        heads = parents.where(present & ~(wanted & (numbers <= most)), places)
        for _ in range((len(places) - 1).bit_length()):
            heads = heads.gather(1, heads)
        clauses = numbers.gather(1, heads) * present
        return cls(clauses[:, None] == places[:most, None] + 1, clauses, heads, history.disliked)

    def places(self) -> list[list[list[int]]]:
        """For each row, the places of the items of each clause that has any."""
        return [
            [[n for n, holds in enumerate(own) if holds] for own in row if any(own)] for row in self.members.tolist()
        ]

    def trees(self, lengths: torch.Tensor) -> list[Node]:
        def joined(word: str, operands: list[Node]) -> Node:
            return Node(False, -1, word, tuple(operands)) if operands[1:] else operands[0]

        negated = (torch.zeros_like(self.heads) if self.negated is None else self.negated).bool().tolist()
        return [
            joined("or", [joined("and", [Node(signs[place], place) for place in clause]) for clause in clauses])
            for clauses, signs in zip(self.places(), negated, strict=True)
        ]


def split_by_rule(history: History, rule: str) -> Split:
    """Split by a rule: `similarity`, `random`, `items` for a clause each, or `one` clause for them all."""
    (rows, n), device = history.present.shape, history.lengths.device
    if rule == "similarity":
        best, parents = _among_newer(_cosines(history)).max(2)
        return Split.of(history, parents, best < _SIMILAR, MOST_CLAUSES)
    if rule == "random":
        # The draws follow from the items, so that a history always gets the same split.
        draws = (history.items[..., 0].detach().float() * 1e4).sin()
        parents = _among_newer((draws[:, :, None] * draws[:, None] * 1e3).sin()).argmax(2)
        return Split.of(history, parents, draws > 0, MOST_CLAUSES)
    newest = torch.full((rows, n), n - 1, device=device)
    return Split.of(history, newest, history.present, n if rule == "items" else 1)


class SplitController(nn.Module):
    """The policy that chooses each item's parent. It reads the item embeddings without changing them.

    It starts as the similarity rule, whose logits are cosines times `chain_bias`, and adds up to `squash` to them.
    """

    def __init__(self, item_width: int, n: int, width: int, squash: float, chain_bias: float) -> None:
        super().__init__()
        self._squash, self._sharpness = squash, 2 * chain_bias
        self.items, self.positions = nn.Linear(item_width, width), nn.Parameter(0.3 * torch.randn(n, width))
        self.pointer, self.opening = nn.Linear(width, width), nn.Linear(width, 1)
        for parameter in (*self.pointer.parameters(), *self.opening.parameters()):
            nn.init.zeros_(parameter)

    def decode(self, history: History, sample: bool) -> Split:
        """Split each history. Without `sample`, every decision is the likeliest one."""
        return self._choose(history, self._logits(history), sample)[0]

    def explore(self, history: History) -> tuple[Split, torch.Tensor, torch.Tensor]:
        """A sampled split, with each row's log-probability and entropy."""
        logs = self._logits(history).log_softmax(2)
        split, choices = self._choose(history, logs, True)
        chosen, entropy = logs.gather(2, choices[:, :, None])[:, :, 0], -(logs.exp() * logs).sum(2)
        return split, (chosen * history.present).sum(1), (entropy * history.present).sum(1)

    def _logits(self, history: History) -> torch.Tensor:
        """Each item's logits, [rows, n, n + 1]: for following each newer item, and for opening a clause."""
        nodes = (
            self.items(F.rms_norm(history.items.detach().float(), history.items.shape[2:])) + self.positions
        ).tanh()
        following = self._sharpness * _cosines(history) + self._squash * (self.pointer(nodes) @ nodes.mT).tanh()
        opening = self._sharpness * _SIMILAR + self._squash * self.opening(nodes).tanh()
        return torch.cat([_among_newer(following), opening], 2)

    def _choose(self, history: History, logits: torch.Tensor, sample: bool) -> tuple[Split, torch.Tensor]:
        logits = logits.detach()
        if sample:
            logits = logits - torch.rand_like(logits).clamp(min=1e-20).log().neg().log()
        choices = logits.argmax(2)
        return Split.of(history, logits[:, :, :-1].argmax(2), choices == logits.shape[1], MOST_CLAUSES), choices


def _cosines(history: History) -> torch.Tensor:
    directions = F.normalize(history.items.detach().float(), dim=2)
    return directions @ directions.mT


def _among_newer(pairs: torch.Tensor) -> torch.Tensor:
    """Mask pairs of items, [rows, n, n], so that each item can only point at a newer one."""
    return pairs.triu(1) + pairs.new_full(pairs.shape[1:], _UNUSABLE).tril()
