"""The operator's log, as text or as one JSON object per line."""

import json
import logging
from datetime import UTC, datetime

from shunter_operator.cache import JobKey

FORMATS = ("text", "json")
_FIELDS = ("namespace", "trainjob", "phase", "reason")


def configure_logging(form: str) -> None:
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(JsonFormatter() if form == "json" else text)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.getLogger("kopf").setLevel(logging.WARNING)  # it logs each handler that succeeds
    logging.getLogger("aiohttp.access").setLevel(logging.WARNING)
    logging.captureWarnings(True)


def about(job: JobKey, **fields: str | None) -> dict[str, str | None]:
    """Returns a log call's `extra` fields, by which a collector can select one job's lines."""
    return {"namespace": job.namespace, "trainjob": job.name, **fields}


class JsonFormatter(logging.Formatter):
    """Formats a log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: value for name in _FIELDS if (value := getattr(record, name, None))},
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)
