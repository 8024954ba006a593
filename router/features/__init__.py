"""Feature extraction: converts a request to the counts, matches and constraints that routing uses."""
