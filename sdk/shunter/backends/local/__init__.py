"""The local backend, which runs a job's plan as processes and directories on this machine."""
