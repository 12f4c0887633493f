"""The two places where a TrainJob can run."""
