"""The laws of logic that the modules are asked to follow, after NCR (Chen et al., WWW 2021)."""

import torch
import torch.nn.functional as F

from fieldcut.models.sequence.architecture import AND, OR
from fieldcut.models.sequence.child import Child


def violations(child: Child, x: torch.Tensor) -> dict[str, torch.Tensor]:
    """Each law's mean penalty over the vectors `x`: 0 if it holds, 1 for unrelated vectors, and at most 2."""
    true, negated = child.truth[None], child.negate(x)
    false, twice = child.negate(true), child.negate(negated)
    sides = {
        "not x opposes x": (negated, -x),
        "not not x = x": (twice, x),
        "not not x opposes not x": (twice, -negated),
        "F opposes T": (false, -true),
        "not not T = T": (child.negate(false), true),
    }
    for op, word, neutral, absorbing in (
        (OR, "or", ("F", false), ("T", true)),
        (AND, "and", ("T", true), ("F", false)),
    ):
        laws = {
            f"x {word} {neutral[0]} = x": (x, neutral[1], x),
            f"x {word} {absorbing[0]} = {absorbing[0]}": (x, absorbing[1], absorbing[1]),
            f"x {word} x = x": (x, x, x),
            f"x {word} not x = {absorbing[0]}": (x, negated, absorbing[1]),
            f"not x {word} x = {absorbing[0]}": (negated, x, absorbing[1]),
        }
        operands = torch.cat([torch.stack([left, right.expand_as(left)], 1) for left, right, _ in laws.values()])
        results = child.combine(torch.full((len(operands),), op, device=x.device), operands).chunk(len(laws))
        sides |= {name: (result, law[2]) for (name, law), result in zip(laws.items(), results, strict=True)}
    return {name: 1 - F.cosine_similarity(left, right, dim=1).mean() for name, (left, right) in sides.items()}
