"""Gates, selectors, budgets, pruned table configs and the verdict. Usable in any training loop."""
