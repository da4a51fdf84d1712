"""Where a program runs, as its environment tells. Nothing here imports TensorFlow."""
