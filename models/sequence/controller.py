"""The policy that writes an expression for each history: an LSTM that points at the unused nodes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from fieldcut.models.sequence.architecture import Architecture
from fieldcut.models.sequence.sequence_model import History

_UNUSABLE = -1e4


@dataclass(frozen=True)
class _Step:
    """One step's logits, each with what was chosen."""

    modules: torch.Tensor
    op: torch.Tensor
    nodes: torch.Tensor
    operands: torch.Tensor
    flags: torch.Tensor
    negate: torch.Tensor

    def log_probability(self) -> torch.Tensor:
        chosen = self.nodes.log_softmax(1).gather(1, self.operands)
        # Operands are drawn without replacement, in either order.
        pair = chosen.sum(1) + (-chosen.expm1()).clamp(min=1e-12).reciprocal().sum(1).log()
        flags = F.logsigmoid(torch.where(self.negate, self.flags, -self.flags)).sum(1)
        return self.modules.log_softmax(1).gather(1, self.op[:, None])[:, 0] + pair + flags

    def entropy(self) -> torch.Tensor:
        flags = torch.stack([self.flags, torch.zeros_like(self.flags)], 2)
        modules, nodes, flags = (
            -(x.softmax(-1) * x.log_softmax(-1)).sum(-1) for x in (self.modules, self.nodes, flags)
        )
        return modules + nodes * ((self.nodes > _UNUSABLE).sum(1) > 2) + flags.sum(1)


class Controller(nn.Module):
    """An LSTM that writes a tree for each history.

    It reads the child's item embeddings, without changing them; or, if not `adaptive`, only their positions.

    Learned logits lie within `squash` of 0. The search starts near a plain chain from the oldest item to the newest:
    its operands' logits are raised by `chain_bias`, and those of NOT are lowered by `not_bias`.
    """

    def __init__(
        self, item_width: int, n: int, width: int, squash: float, not_bias: float, chain_bias: float, adaptive: bool
    ) -> None:
        super().__init__()
        self._squash, self._not_bias, self._chain_bias = squash, not_bias, chain_bias
        self.items = nn.Linear(item_width, width, bias=False) if adaptive else None
        self.positions, self.start = nn.Parameter(torch.empty(n, width)), nn.Parameter(torch.empty(width))
        self.cell, self.ops = nn.LSTMCell(width, width), nn.Parameter(torch.empty(2, width))
        self.module_head = nn.Linear(width, 2, bias=False)
        self.node_key, self.state_key = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.pointer, self.not_head = nn.Parameter(torch.empty(width)), nn.Parameter(torch.empty(width))
        for name, parameter in self.named_parameters():
            if "bias" not in name:
                nn.init.uniform_(parameter, -0.1, 0.1)

    def decode(self, history: History, sample: bool) -> Architecture:
        """Write an expression for each history. Without `sample`, every decision is the likeliest one."""
        return self._run(history, sample, None)[0]

    def explore(
        self, history: History, given: Architecture | None = None
    ) -> tuple[Architecture, torch.Tensor, torch.Tensor]:
        """A sampled or the `given` architecture, with each row's log-probability and entropy."""
        architecture, steps = self._run(history, True, given)
        # One-item histories take no step, and must still have a gradient.
        log_probability = entropy = (0 * self.start.sum()).expand(len(history.lengths))
        for rows, step in steps:
            log_probability = log_probability.index_add(0, rows, step.log_probability())
            entropy = entropy.index_add(0, rows, step.entropy())
        return architecture, log_probability, entropy

    def _run(
        self, history: History, sample: bool, given: Architecture | None
    ) -> tuple[Architecture, list[tuple[torch.Tensor, _Step]]]:
        # With the longest histories first, the rows that still have a step to take are always the leading ones.
        lengths, order = history.lengths.sort(descending=True, stable=True)
        unused, (count, n) = history.present[order], history.present.shape
        nodes = self.positions.expand(count, -1, -1)
        if self.items:
            items = history.items.detach()
            nodes = nodes + (self.items(items) * items.square().mean(2, keepdim=True).add(1e-12).rsqrt()).float()[order]
        keys, state = self.node_key(nodes), None
        inputs = self.start + (nodes * unused[:, :, None]).sum(1) / lengths[:, None]
        op, operands = order.new_zeros(count, n - 1), order.new_zeros(count, n - 1, 2)
        chosen, steps = Architecture(op, operands, operands.bool()), []
        for number, active in enumerate((lengths[:, None] > torch.arange(1, n, device=order.device)).sum(0).tolist()):
            if not active:
                break
            if active < len(nodes):
                nodes, keys, unused, inputs, order = (part[:active] for part in (nodes, keys, unused, inputs, order))
                state = state and (state[0][:active], state[1][:active])
            state = self.cell(inputs, state)
            modules = self._squashed(self.module_head(state[0]))
            op = given.op[order, number] if given else _noisy(modules, sample).argmax(1)
            state = self.cell(F.embedding(op, self.ops), state)
            matches = (keys + self.state_key(state[0])[:, None]).tanh()
            pointed = self._squashed(matches @ self.pointer)
            if self._chain_bias:
                in_chain = unused.cumsum(1) <= (1 if number else 2)
                in_chain[:, -1] |= number > 0
                pointed = pointed + self._chain_bias * in_chain
            pointed = pointed.where(unused, _UNUSABLE)
            pair = given.operands[order, number] if given else _noisy(pointed, sample).topk(2).indices.sort().values
            flags = self._squashed((matches @ self.not_head).gather(1, pair)) - self._not_bias
            negate = flags + torch.rand_like(flags).logit() > 0 if sample else flags > 0
            negate = given.negate[order, number] if given else negate
            chosen.op[order, number], chosen.operands[order, number], chosen.negate[order, number] = op, pair, negate
            steps.append((order, _Step(modules, op, pointed, pair, flags, negate)))
            if number < n - 2:
                inputs = nodes.gather(1, pair[:, :, None].expand(-1, -1, nodes.shape[2])).sum(1) / 3
                joined = state[0][:, None]
                nodes, keys = torch.cat([nodes, joined], 1), torch.cat([keys, self.node_key(joined)], 1)
                unused = F.pad(unused.scatter(1, pair, False), (0, 1), value=True)
        return chosen, steps

    def _squashed(self, logits: torch.Tensor) -> torch.Tensor:
        return self._squash * logits.float().tanh()


def _noisy(logits: torch.Tensor, sample: bool) -> torch.Tensor:
    """The largest of these are a draw without replacement."""
    return logits - torch.rand_like(logits).clamp(min=1e-20).log().neg().log() if sample else logits
