"""Plan the cells, schedule and judge them, and reuse earlier verdicts."""
