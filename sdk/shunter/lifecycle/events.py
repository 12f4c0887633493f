from shunter.lifecycle.status import status_events as announcements

__all__ = ["announcements"]
