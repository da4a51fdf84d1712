"""The PyTorch peers: a twin of each of the real workloads, and a loop that trains it."""
