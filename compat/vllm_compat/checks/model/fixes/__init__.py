"""Search for the smallest change that makes a failing cell pass, by rerunning it."""
