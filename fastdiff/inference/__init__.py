"""Applying a trained model to tensors, scans and files."""
