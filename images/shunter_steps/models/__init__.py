"""Builds, shards and loads models."""
