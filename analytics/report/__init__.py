"""The routing report: tier distribution, cost and quality, rendered as text, JSON or HTML."""
