"""The `turnout` commands that read or write the store."""
