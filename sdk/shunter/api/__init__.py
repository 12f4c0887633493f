"""What users write and read: the three resources, addresses, settings and log lines."""
