"""Event schemas (request, decision, outcome) and their JSON codec."""
