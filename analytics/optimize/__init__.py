"""The optimizer behind `turnout tune` and `turnout learn`. It starts in `job.py`.

It searches one of two policy spaces, `thresholds` or `learned`; every other step is shared. `council`
rebuilds a council's memory.
"""
