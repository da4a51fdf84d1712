"""One file for each kind of data that a pipeline can start from."""
