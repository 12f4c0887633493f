"""Writes metrics.jsonl again as TensorBoard events."""

import json
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

_SCALARS = ("loss", "lr", "grad_norm", "tokens_per_second", "held_out_loss")


def write_tensorboard(metrics: Path, folder: Path) -> None:
    writer = EventFileWriter(str(folder), max_queue_size=1000)
    moment = time.time()
    with metrics.open() as lines:
        for step in map(json.loads, lines):
            moment += step["seconds"]
            group = "synthetic/" if step.get("synthetic") else ""
            values = [
                Summary.Value(tag=group + tag, simple_value=step[tag])
                for tag in _SCALARS
                if tag in step
            ]
            writer.add_event(
                Event(wall_time=moment, step=step["step"], summary=Summary(value=values))
            )
    writer.close()
