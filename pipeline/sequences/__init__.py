"""Interaction logs, the next-item learner and ranking."""
