"""The rows of a Parquet or Arrow file."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from shunter_steps.core.step import StepError
from shunter_steps.data.columns import normal
from shunter_steps.data.text_files import Row

_BATCH_ROWS = 64


def typed_rows(stream: BinaryIO, name: str, form: str, column: str | None) -> Iterator[Row]:
    """Of a Parquet file that has `column`, nothing else is read."""
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        batches: Any
        if form == "parquet":
            table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
            wanted = [own for own in table.schema_arrow.names if normal(own) == column]
            batches = table.iter_batches(_BATCH_ROWS, columns=wanted or None, use_threads=False)
        else:
            stream.seek(8 if stream.read(6) == b"ARROW1" else 0)  # a file is a stream in a frame
            batches = pyarrow.ipc.open_stream(stream)
        parts = (
            batch.slice(start, _BATCH_ROWS)
            for batch in batches
            for start in range(0, len(batch), _BATCH_ROWS)
        )
        values = (
            {name: _without_padding(cell) for name, cell in row.items()}
            for part in parts
            for row in part.to_pylist()
        )
        yield from (Row(f"{name} row {number}", value) for number, value in enumerate(values, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise StepError(f"{name} is not a readable {form.title()} file: {error}") from None


def _without_padding(value: Any) -> Any:
    """Drop null fields: Arrow gives each object those of all the others, such as other tools'."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return list(map(_without_padding, value)) if isinstance(value, list) else value
