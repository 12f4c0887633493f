"""Sends metrics to MLflow and Weights & Biases."""
