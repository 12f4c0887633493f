"""From a TrainJob and its runtime to the objects that run it. Nothing here does I/O."""
