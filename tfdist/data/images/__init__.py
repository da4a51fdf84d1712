"""Decoding images and masks, whole or by region."""
