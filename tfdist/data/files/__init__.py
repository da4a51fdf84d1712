"""Finding and reading files, local or remote."""
