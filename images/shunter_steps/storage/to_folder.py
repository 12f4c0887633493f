from shunter_steps.checkpoint.remote import Remote as FolderDestination  # noqa: F401
