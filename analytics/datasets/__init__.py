"""Load labeled prompts and logged decisions for optimization, evaluation and replay."""
