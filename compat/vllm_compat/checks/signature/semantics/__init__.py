"""What modules, classes, type hints, containers and conditions mean in Python."""
