"""The Hub and S3, for the initializers and the exporter alike."""
