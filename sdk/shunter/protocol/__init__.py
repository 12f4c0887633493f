"""The formats in which pods, the operator and the client exchange information."""
