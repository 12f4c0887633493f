"""What every step uses: its log, the workspace, the cache and checksums."""
