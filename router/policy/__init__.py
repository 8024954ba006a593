"""The policy schema, the presets, and policy file loading and saving."""
