"""GPU kernels that are written in Triton, and run inside the code that XLA compiles."""
