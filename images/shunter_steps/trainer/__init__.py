"""The training session, the step loop and the objectives that all engines share."""
