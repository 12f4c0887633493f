"""The command that starts torchtune."""

TUNE_RUN = ["tune", "run"]
