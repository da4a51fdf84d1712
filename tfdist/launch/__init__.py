"""Starting workers. Nothing here imports TensorFlow."""
