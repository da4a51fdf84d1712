"""Complete training programs, each one command."""
