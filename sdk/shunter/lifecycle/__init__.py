"""The rules that turn a plan and the observed state into a status and actions, without I/O."""
