"""Chooses a corpus's files, and streams their documents from the store."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from shunter.api.names import DATASET_PATH
from shunter.protocol.cache import key_of
from shunter.training.settings import Settings
from shunter_steps.core.cache import Cache
from shunter_steps.core.step import StepError
from shunter_steps.data.columns import fields_of, is_blank, normalize_name
from shunter_steps.data.data_files import (
    CARD,
    MAX_CARD_BYTES,
    DatasetCard,
    FileChoice,
    matches_glob,
)
from shunter_steps.data.formats import is_blank_row
from shunter_steps.data.readers import FORMATS, as_text, format_of, lines_of, rows_of
from shunter_steps.storage.base import RemoteFile, Storage

_PIECE_CHARACTERS = 100_000


@dataclass(frozen=True)
class Piece:
    """A document, or a part of one. A text file is one document, however large."""

    text: str
    first: bool = True
    last: bool = True


def corpus_files(
    listed: list[RemoteFile], dataset: Path, settings: Settings, card: DatasetCard, is_hub: bool
) -> list[RemoteFile]:
    def relative(text: str) -> str:
        """Strip the dataset directory, which Kubeflow's SDK puts before a file's name."""
        return str(Path(text.removeprefix(str(dataset)).removeprefix(DATASET_PATH).lstrip("/")))

    directory = Path(relative(settings.data_dir or ""))
    files = {Path(file.path): _with_content(file) for file in listed}
    visible = sorted(p for p in files if p.is_relative_to(directory) and not p.name.startswith("."))
    if not settings.data_files:
        # Files with the same name are not compared, since that would read both in full.
        choice = FileChoice(
            Path(), directory, settings, settings.split, card, is_hub, lambda *_: False
        )
        return [files[path] for path in choice.among(visible)]
    chosen: list[Path] = []
    for pattern in settings.data_files:
        wanted = directory / relative(pattern)
        if not (found := [path for path in visible if matches_glob(path, wanted)]):
            raise StepError(f'dataset.data_files: no file of the corpus matches "{pattern}"')
        chosen += found
    return [files[path] for path in dict.fromkeys(chosen)]


def card_of(source: Storage, listed: list[RemoteFile], cache: Cache | None) -> DatasetCard:
    """Read the dataset card. It is cached, so that cached tokens need no network."""
    if not (file := next((file for file in listed if file.path == CARD), None)):
        return DatasetCard()
    cache, request = cache if file.content else None, key_of("card", file.content)
    if not (known := cache.recall(request) if cache else {}):
        with source.open(file) as stream:
            known = {"text": stream.read(MAX_CARD_BYTES).decode(errors="replace")}
        if cache:
            cache.remember(request, known)
    return DatasetCard.parse(known["text"].encode())


def pieces_of(source: Storage, file: RemoteFile, settings: Settings) -> Iterator[Piece]:
    column = normalize_name(settings.column_map.get("text", "text"))
    if not (form := settings.source or format_of(Path(file.path))):
        raise StepError(f"{file.path} is not {FORMATS} by its extension; set dataset.source")
    with source.open(file) as stream:
        if form == "text":
            yield from _text_pieces(stream, file.path)
            return
        rows = rows_of(stream, file.path, form, settings, column)
        for row in (row for row in rows if not is_blank_row(row)):
            if column not in (fields := fields_of(row.value, row.place)):
                problem = f"{row.place} has the columns {', '.join(list(fields)[:20])}"
                raise StepError(
                    f"{problem}; name the text column, as in dataset.column_map={{text: body}}"
                )
            if not is_blank(text := fields[column]):
                if not isinstance(text, str):
                    raise StepError(f'{row.place}: "{column}" must be text')
                yield Piece(text.encode(errors="replace").decode())  # crawls have lone surrogates


def _with_content(file: RemoteFile) -> RemoteFile:
    """Identify a local file by its path and mtime: hashing it would cost what the cache saves."""
    if file.content or not Path(file.key).is_absolute():
        return file
    return replace(file, content=f"{file.key} {Path(file.key).stat().st_mtime_ns}")


def _text_pieces(stream: BinaryIO, name: str) -> Iterator[Piece]:
    lines: list[str] = []
    characters, first = 0, True
    with as_text(stream, name) as file:
        for line in lines_of(file, name):
            # A token can hold a run of white space, so avoid splitting before one.
            if characters > _PIECE_CHARACTERS * (10 if line[:1].isspace() else 1):
                yield Piece("".join(lines), first, last=False)
                lines, characters, first = [], 0, False
            lines.append(line)
            characters += len(line)
    if characters:
        yield Piece("".join(lines), first)
