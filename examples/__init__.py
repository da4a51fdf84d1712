"""Ordinary Keras programs, in which only the strategy line and the `fit` call have changed."""
