"""Off-policy estimators, confidence intervals and baselines. They operate on arrays and perform no I/O."""
