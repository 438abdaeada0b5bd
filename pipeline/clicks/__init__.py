"""Click models in training: the learner, holdouts, trials, budgets and savings."""
