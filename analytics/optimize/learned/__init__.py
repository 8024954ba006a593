"""Train a policy that predicts each model's quality and cost, from a store or a labeled dataset."""
