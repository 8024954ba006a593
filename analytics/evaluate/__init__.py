"""Compare policies on a labeled dataset, where every model's outcome is known."""
