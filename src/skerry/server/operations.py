"""What users do to jobs. Each operation is on disk before it returns, and safe to repeat."""

import asyncio
import random
import time
from contextlib import suppress
from sqlite3 import Connection
from typing import NamedTuple

from skerry.model import names
from skerry.model.errors import BadInput, DiskFull, SkerryError, WrongState
from skerry.model.spec import JobSpec
from skerry.model.states import FINAL_STATES, State
from skerry.node.user_files import remove_tree
from skerry.policy import queueing
from skerry.policy.admission import admit
from skerry.server import volume_claims
from skerry.server.identity.person import Person
from skerry.server.leave import check_leave
from skerry.server.services import Services
from skerry.server.volume_access import check_mounts
from skerry.store import jobs, queues, units, volumes
from skerry.store.change import Change
from skerry.store.jobs import Job
from skerry.store.unit_changes import NewUnits

_JOBS_PER_PRUNE_COMMIT = 500


class Admitted(NamedTuple):
    spec: JobSpec
    warnings: list[str]
    work: NewUnits | None = None


def submit(services: Services, spec: JobSpec, key: str | None, user: str) -> tuple[Job, list[str]]:
    """Return the job and its warnings."""
    considered = consider(services, spec, key, user)
    if isinstance(considered, Job):
        return considered, []
    return enter(services, considered.spec, key, user, considered.warnings)


def consider(services: Services, spec: JobSpec, key: str | None, user: str) -> Admitted | Job:
    """Raise if it can never run. A key seen before gives the job that it made then."""
    spec = completed(services, spec)
    return made_earlier(services, spec, key) or Admitted(spec, admit_job(services, spec, user))


def made_earlier(services: Services, spec: JobSpec, key: str | None) -> Job | None:
    earlier = services.submitted_with(key) if key else None
    if earlier and jobs.spec(services.db, earlier.id) != spec:
        raise BadInput(f"the idempotency key was used for a different job, {earlier.name}")
    return earlier


def admit_job(services: Services, spec: JobSpec, user: str) -> list[str]:
    """Each of its task groups is judged as a job of its own would be."""
    if spec.has_units:
        raise BadInput("a job of work units is submitted with them, to /unit-jobs", "has_units")
    warnings = []
    for number, group in enumerate(spec.by_group()):
        with spec.about_group(number):
            warnings += admit_spec(services, group, user)
    return list(dict.fromkeys(warnings))


def completed(services: Services, spec: JobSpec) -> JobSpec:
    """With its queue's default wall time, its claims' volumes, and its cluster's exact name."""
    queue = queues.policy(services.db).queue(spec.namespace, spec.queue)
    spec = volume_claims.with_volumes(services, spec)
    if queue.default_wall_seconds and not (spec.wall_seconds or spec.sbatch):
        spec = spec.model_copy(update={"wall_seconds": queue.default_wall_seconds})
    if spec.cluster == names.LOCAL_CLUSTER:
        return spec
    return spec.model_copy(update={"cluster": services.slurm.site(spec.cluster).name})


def enter(
    services: Services,
    spec: JobSpec,
    key: str | None,
    user: str,
    warnings: list[str],
    work: NewUnits | None = None,
) -> tuple[Job, list[str]]:
    """Store a job that has been admitted."""
    with services.ledger.change() as change:
        job_id = record(change, spec, key, user, work)
    services.ledger.rush.note_submission(job_id)
    job = jobs.by_id(services.db, job_id)
    assert job
    return job, [*warnings, *early_failure(job)]


def record(
    change: Change, spec: JobSpec, key: str | None, user: str, work: NewUnits | None = None
) -> int:
    db = change.db
    queueing.check_open(queues.policy(db).queue(spec.namespace, spec.queue))
    return change.submit(
        spec, _choose_name(db, spec), user, key, _find_parents(db, spec), work=work
    )


def check_recordable(db: Connection, spec: JobSpec) -> None:
    """Raise what `record` would."""
    queueing.check_open(queues.policy(db).queue(spec.namespace, spec.queue))
    _choose_name(db, spec)
    _find_parents(db, spec)


def early_failure(job: Job) -> list[str]:
    has_failed = job.status.state is State.FAILED and not job.status.released
    return [f"{job.name} has already failed: {job.status.reason}"] if has_failed else []


def cancel(services: Services, job: Job) -> Job:
    if job.status.state in FINAL_STATES:
        return job
    try:
        with services.ledger.change() as change:
            change.cancel(job.id)
    except DiskFull as error:
        # The job may be the very thing that is filling the disk.
        if (
            job.status.released
            and job.cluster == names.LOCAL_CLUSTER
            and services.engine.stop_unrecorded(job.id)
        ):
            note = f"{job.name} is being stopped, but that cannot be recorded yet"
            raise DiskFull(f"{note}: {error}") from None
        raise
    return services.reload(job)


async def retry(services: Services, job: Job, key: str | None) -> tuple[Job, list[str]]:
    async with services.pruning:
        job = services.reload(job)
    if key and key == job.retry_key:
        services.ledger.check_in_place()
        return job, []
    if job.status.state is State.SUCCEEDED:
        return job, [f"{job.name} has nothing to retry: all its tasks succeeded"]
    if jobs.spec(services.db, job.id).sbatch:
        raise WrongState(f"cannot retry {job.name}, which Slurm ran by itself; submit it again")
    queueing.check_open(queues.policy(services.db).queue(job.namespace, job.queue))
    warnings = [
        warning
        for spec in units.group_specs(services.db, job.id)
        for warning in admit_spec(services, spec, job.submitted_by)
    ]
    try:
        with services.ledger.change() as change:
            status = change.retry(job.id, key)
            if status.state is State.FAILED:
                raise WrongState(status.reason)
    except WrongState as error:
        raise WrongState(f"cannot retry {job.name}: {error}") from None
    warnings += [
        f"{child.name} failed without running, for its dependencies; retry it too if you want it"
        for child in jobs.children(services.db, job.id, State.FAILED)
        if not child.status.released
    ]
    return services.reload(job), warnings


async def prune(services: Services, person: Person, older_than: float, dry_run: bool) -> list[str]:
    ended_before = time.time() - older_than
    async with services.pruning:
        old = jobs.prunable(services.db, ended_before)
        old = [job for job in old if person.is_admin or person.owns(job)]
        if dry_run:
            return [job.name for job in old]
        # The bill learns whose a Slurm run is from its job. A full disk must not stop a prune.
        with suppress(SkerryError):
            await services.clusters.read_meters()
        # Logs go first: on a full disk, that is what makes room to delete the rows.
        directories = [services.home.job_logs(job.id) for job in old]
        await asyncio.to_thread(_remove_all, directories)
        for start in range(0, len(old), _JOBS_PER_PRUNE_COMMIT):
            with services.ledger.change() as change:
                for job in old[start : start + _JOBS_PER_PRUNE_COMMIT]:
                    change.forget(job)
            await asyncio.sleep(0)
    return [job.name for job in old]


def _remove_all(directories: list[str]) -> None:
    for directory in directories:
        remove_tree(directory)


def admit_spec(services: Services, spec: JobSpec, user: str) -> list[str]:
    if services.home.is_full():
        raise services.home.full_disk_error()
    check_mounts(services, spec, user)
    warnings = check_leave(services, spec, user)
    queue = queues.policy(services.db).queue(spec.namespace, spec.queue)
    warnings += queueing.admit(spec, queue)
    if spec.cluster != names.LOCAL_CLUSTER:
        warnings += services.slurm.admit(spec)
    else:
        paths = volumes.paths(services.db, services.home) if spec.mounts else {}
        warnings += admit(spec, services.engine.offer(spec), paths)
    if queue.budget:
        services.gate.check_affordable(spec, queue.budget)
    return warnings


def _choose_name(db: Connection, spec: JobSpec) -> str:
    if spec.name:
        if jobs.exists(db, spec.name, spec.namespace):
            suffix = "use generateName" if spec.task_groups else "end it with '-'"
            raise BadInput(
                f"there already is a job {spec.name}; choose another name, or {suffix} "
                "to have a suffix added",
                "name",
            )
        return spec.name
    program = spec.command[0] if spec.command and spec.script is None else spec.image
    prefix = spec.name_prefix or names.job_prefix_for(program or "")
    while True:
        name = prefix + "".join(random.choices(names.SUFFIX_ALPHABET, k=names.SUFFIX_LENGTH))
        if not jobs.exists(db, name, spec.namespace):
            return name


def _find_parents(db: Connection, spec: JobSpec) -> list[Job]:
    parents = []
    for position, dependency in enumerate(spec.after):
        try:
            parents.append(jobs.find(db, dependency.job, None, spec.namespace))
        except BadInput as error:
            message = f"the dependency {dependency.type}:{dependency.job}: {error}"
            raise BadInput(message, f"after.{position}") from None
    return parents
