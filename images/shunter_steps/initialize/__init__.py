"""The initializer step: downloads a model or a dataset."""
