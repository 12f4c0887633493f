"""What planning tells the steps about an export, beside its URI, and how one is verified."""

# Identifies the job that owns an export, because names are reused, also across clusters.
JOB_UID_VARIABLE = "SHUNTER_JOB_UID"
REPLACE_VARIABLE = "SHUNTER_EXPORT_REPLACE"
# The mount of a file:// destination, if its volume is deleted with the pod or the job.
TEMPORARY_MOUNT_VARIABLE = "SHUNTER_EXPORT_TEMPORARY_MOUNT"
# Lets NetworkPolicies select the pods that export, including helper pods, which have no job label.
EXPORTER_LABEL = "shunter/exporter"
# Replaces the exporter's command. It exits 0 only if the job's whole export is still there.
VERIFY_COMMAND = ("python", "-m", "shunter_steps.export.verify")
