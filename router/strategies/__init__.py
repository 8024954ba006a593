"""Implementations of `router.selection.Strategy`: score, council and learned."""
