"""For the report: which fields went only because their partner had gone."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from fieldcut.selection.costs import Move
from fieldcut.selection.curve import Step


class Partners:
    """Notices the fields whose effect vanished along with another field, so that the report can say why they went."""

    def __init__(self) -> None:
        self._effects: Mapping[Move, float] = {}
        self._partner_of: dict[Move, str] = {}
        self._gone: Step | None = None

    def observe(self, effects: Mapping[Move, float], pairs: Iterable[tuple[str, str]]) -> None:
        """Take note of one round. `effects` are this round's, and `pairs` are those that the model had not learned."""
        if (gone := self._gone) and gone.move.fields and gone.worth > 2 * gone.error:
            name = gone.move.fields[0]
            before = {Move((other,)): gone.worth for pair in pairs if name in pair for other in pair} | dict(
                self._effects
            )
            for move, effect in before.items():
                if move != gone.move and effect > gone.worth / 5 and effects.get(move, 0) < effect / 4:
                    self._partner_of[move] = name
        self._effects, self._gone = effects, None

    def label(self, taken: Sequence[Step]) -> list[Step]:
        self._gone = max(taken, key=lambda step: step.worth)
        return [dataclasses.replace(step, partner=self._partner_of.pop(step.move, None)) for step in taken]
