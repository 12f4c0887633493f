"""The components through which torchtune's own recipes use a job's workspace."""
