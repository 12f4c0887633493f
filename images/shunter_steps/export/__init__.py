"""The exporter step: turns the trained shards into files that other programs load."""
