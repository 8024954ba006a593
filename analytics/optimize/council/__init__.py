"""Rebuilds a council policy's memory from the outcomes of its deliberations."""
