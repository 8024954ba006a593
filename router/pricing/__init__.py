"""The cost model: token rates, their sources, and their precedence."""
