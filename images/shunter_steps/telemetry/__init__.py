"""Metrics, progress reports, trackers and the watchdog."""
