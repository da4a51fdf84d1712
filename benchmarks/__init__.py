"""Times tfdist beside its peers: python -m benchmarks --help."""
