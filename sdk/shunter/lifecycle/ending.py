from shunter.lifecycle.status import ended, without_activity

__all__ = ["ended", "without_activity"]
