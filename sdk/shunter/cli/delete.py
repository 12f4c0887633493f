"""`shunter delete`."""

from shunter.api.errors import InvalidInput
from shunter.backends.base import Backend, StoredJob, as_deleted
from shunter.cli.output import confirm, say
from shunter.client.deletion_guard import delete_job, find_job, only_copy


def delete_command(backend: Backend, name: str, *, agreed: bool, keep: bool) -> None:
    if agreed and keep:
        raise InvalidInput("--keep", "contradicts --yes, which deletes the results too; drop one")
    job = find_job(backend, name)
    place = None if agreed or keep else only_copy(backend, job)
    question = f"The results or checkpoints of {name} may exist only at {place}. Delete them?"
    if place and not confirm(question):
        ways = f"`shunter results {name} DIR` or `shunter export {name} --to URI`"
        fix = f"pass --yes, once {ways} has saved what you need"
        raise InvalidInput(
            "", f"{name} was not deleted; {fix}{'' if job.is_deleted else ', or --keep'}"
        )
    is_kept = delete_job(backend, job, discard=not keep)
    say(f"Deleted {name}")
    if is_kept:
        say_kept(backend, job)


def say_kept(backend: Backend, job: StoredJob) -> None:
    name = as_deleted(job.body, job.status).reference
    ways = f"`shunter results {name} DIR` fetches the results, and `shunter delete {name}` frees it"
    say(f"The volume of {job.name} is kept {backend.place}: {ways}")
