"""What the actors stand on: jobs, threads, locks, the clock, restarts and subscribers.

Nothing here knows of a particular actor, or of the cycle.
"""
