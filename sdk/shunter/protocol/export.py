"""What planning tells the steps about an export, beside its URI, and how one is verified."""

# A name may be used again, in another cluster too. The UID says whose an export is.
JOB_UID_VARIABLE = "SHUNTER_JOB_UID"
REPLACE_VARIABLE = "SHUNTER_EXPORT_REPLACE"
# The mount that a file:// destination is on, if its volume goes with the pod or the job.
TEMPORARY_MOUNT_VARIABLE = "SHUNTER_EXPORT_TEMPORARY_MOUNT"
# For NetworkPolicies. A helper pod that sends or verifies an export has no label of its job's.
EXPORTER_LABEL = "shunter/exporter"
# In place of the exporter's command. It exits 0 only if the job's whole export is still there.
VERIFY_COMMAND = ("python", "-m", "shunter_steps.export.verify")
