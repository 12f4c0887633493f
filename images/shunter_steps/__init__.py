"""The programs that run in a TrainJob's pods."""
