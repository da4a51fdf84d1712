"""Finding out what is wrong with a machine, and what limits a run."""
