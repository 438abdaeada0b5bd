"""The default MANAS: an OR of AND clauses. Each clause asks the catalogue on its own, and the OR mixes the answers."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fieldcut.models.layers import Dropout, Linear, linear
from fieldcut.models.sequence.child import TwoLayers
from fieldcut.models.sequence.losses import Softmax
from fieldcut.models.sequence.sequence_model import Events, History, SequenceModel
from fieldcut.models.sequence.splitting import Split, SplitController, split_by_rule

_HIDDEN_DROPOUT, _ABSENT, _MAX_LOGIT = 0.2, -1e4, 80.0
# The share of all the events that each clause gets, and the share of the loss that clauses answer for on their own.
_CONTEXT, _OWN_LOSS = 0.3, 0.3


class _Conjunction(nn.Module):
    """AND: a gate and a correction for each event, [events, width], from itself and the event that `heads` names."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.first, self.second = Linear(width, 2 * hidden), Linear(hidden, 2 * width)
        self.dropout = Dropout(_HIDDEN_DROPOUT)
        nn.init.zeros_(self.second.bias)

    def forward(self, events: torch.Tensor, heads: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # A CPU compiles a bf16 kernel for each new number of rows.
        with torch.autocast("cpu", enabled=False):
            own, as_head = self.first(events.float()).chunk(2, 1)
            hidden = F.leaky_relu((own + as_head.index_select(0, heads)) / 2**0.5)
            return self.second(self.dropout(hidden)).chunk(2, 1)


class Clauses(SequenceModel):
    """The default next-item model, which scores by an OR of AND clauses.

    `clauses` is `learned`, for the controller's split, or a rule. `slices` is the size of the training's ensemble.

    A row's query holds each clause's vector and a constant: the log of its share, less that of its normaliser.
    A small network guesses that normaliser, so scoring a few candidates needs no pass over the catalogue.
    """

    is_steady = writes_expressions = True

    def __init__(
        self,
        width: int,
        history: int,
        hidden: int,
        dropout: float,
        clauses: str,
        slices: int,
        controller: Mapping[str, Any],
        greedy_training: bool,
    ) -> None:
        super().__init__()
        self._rule, self._slices, self._greedy_training = clauses, slices, greedy_training
        ages = torch.arange(history, 0, -1)
        self.events, self.recency = (
            Events(width, history, dropout),
            nn.Parameter(ages.rsqrt()[:, None].repeat(1, width)),
        )
        self.negation = TwoLayers(width, hidden, width, _HIDDEN_DROPOUT, count=1)
        self.conjunction = _Conjunction(width, hidden)
        self.norm, self.sharpness = nn.LayerNorm(width), nn.Parameter(torch.zeros(history + 1))
        self.place_shares, self.salience = nn.Parameter(-ages.log()), nn.Parameter(torch.zeros(width))
        self.normaliser = TwoLayers(width, hidden, 1, 0, count=1)
        for module in (self.negation, self.conjunction, self.normaliser):
            nn.init.zeros_(module.second.weight)
        if clauses == "learned":
            self.controller = SplitController(
                width, history, controller["width"], controller["squash"], controller["chain_bias"]
            )

    def architecture(self, history: History, sample: bool) -> Split:
        with torch.no_grad(), torch.autocast(history.items.device.type, enabled=False):
            if self._rule != "learned":
                return split_by_rule(history, self._rule)
            return self.controller.decode(history, sample and not (self.training and self._greedy_training))

    def forward(self, history: History, architecture: Split | None = None) -> torch.Tensor:
        vectors, log_shares = self._clauses(history, architecture or self.architecture(history, False))
        constants = log_shares - self._log_normalisers(vectors)
        return torch.cat([vectors / self._slices, constants[:, :, None]], 2).flatten(1)

    def keys(self, items: torch.Tensor) -> torch.Tensor:
        return F.pad(items, (0, 1), value=1)

    def clause_scores(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """About the log of the chance that each clause gives each candidate: [rows, clauses, candidates]."""
        queries = queries.unflatten(1, (queries.shape[1] // keys.shape[-1], keys.shape[-1]))
        if keys.dim() == 2:
            return linear(queries.flatten(0, 1), keys).unflatten(0, queries.shape[:2])
        return queries @ keys.mT

    def scores(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """The OR of the clauses' scores, on the scale of an ensemble's summed scores, as every model's are."""
        # Far quicker than `logsumexp`, and the logs of chances lie well within these bounds.
        chances = self.clause_scores(queries, keys).clamp_(-_MAX_LOGIT, _MAX_LOGIT).exp_()
        return chances.sum(1).log_().mul_(self._slices)

    def softmax_losses(self, history: History, softmax: Softmax) -> tuple[torch.Tensor, torch.Tensor]:
        split = self.architecture(history, True)
        vectors, log_shares = self._clauses(history, split, softmax.steady)
        (rows, clauses), exists = log_shares.shape, split.members.any(2).flatten()
        used = torch.arange(len(exists), device=exists.device) if softmax.steady else exists.nonzero()[:, 0]
        queries = vectors.flatten(0, 1).index_select(0, used)
        logs, normalisers = softmax(queries, used // clauses)
        logs = logs.new_zeros(rows * clauses, logs.shape[1]).index_copy(0, used, logs).unflatten(0, (rows, clauses))
        mixed = (log_shares[:, :, None] + logs).logsumexp(1)
        alone = (log_shares.detach().exp()[:, :, None] * logs).sum(1)
        # What all the clauses' normalisers have in common changes no ranking, and is far from where the guess starts.
        misses = (
            self._log_normalisers(queries.detach()) - (normalisers.mean(1) - softmax.log_weights.logsumexp(0)).detach()
        )
        guessing = F.smooth_l1_loss(misses * exists[used], torch.zeros_like(misses), reduction="none")
        losses = -mixed.lerp(alone, _OWN_LOSS).mean(1)
        return losses.index_add(0, used // clauses, guessing), losses.new_zeros(())

    def _clauses(self, history: History, split: Split, steady: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """Each clause's vector, [rows, clauses, width], and the log of its share of the row."""
        rows, clauses, n = split.members.shape
        # Most places of most histories are empty, so they are left out unless the shapes must stay the same.
        slots = torch.arange(rows * n, device=history.items.device) if steady else history.slots
        events, owners = self.events.at(history, slots), slots // n
        if history.disliked is not None:
            # NOT starts as no change: what a user disliked still tells what they were looking for.
            events = events + history.disliked.flatten()[slots, None] * self.negation(events)
        heads = torch.searchsorted(slots, owners * n + split.heads.flatten()[slots])
        gates, corrections = self.conjunction(events, heads)
        weighted = events * F.embedding(slots % n, self.recency)
        terms = torch.addcmul(corrections, weighted, gates.sigmoid(), value=2)
        # Clauses count from 1. An empty place adds to clause 0, which is dropped.
        numbers = split.numbers.flatten()[slots] + owners * (clauses + 1)
        joined, context = (
            each.new_zeros(rows * (clauses + 1), each.shape[1])
            .index_add(0, numbers, each)
            .unflatten(0, (rows, -1))[:, 1:]
            for each in (terms, weighted)
        )
        vectors, members = self.norm(joined + _CONTEXT * context.sum(1, keepdim=True)).float(), split.members.float()
        vectors = vectors * (3 * F.embedding(split.members.sum(2), self.sharpness[:, None])).exp()
        places = (members * self.place_shares.exp()).sum(2)
        logits = places.clamp(min=1e-30).log() + 0.1 * (vectors * self.salience).sum(2)
        return vectors, logits.masked_fill(places == 0, _ABSENT).log_softmax(1)

    def _log_normalisers(self, vectors: torch.Tensor) -> torch.Tensor:
        return self.normaliser(vectors.flatten(0, -2)).float().view(vectors.shape[:-1])
