"""What the actors stand on: jobs, threads, locks, the clock, restarts and subscribers."""
