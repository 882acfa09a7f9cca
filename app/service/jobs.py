"""Reading, cancelling and deleting jobs."""

from uuid import UUID

from hubscore.app.service.context import Service
from hubscore.app.store import jobs, queue
from hubscore.schemas.errors import ConflictError
from hubscore.schemas.jobs import JobStatus


def find_job(service: Service, raw_id: str) -> jobs.JobBrief | None:
    """Return the job, or None if `raw_id` is unknown or not a UUID."""
    try:
        job_id = UUID(raw_id)
    except ValueError:
        return None
    return service.run_query(jobs.find_brief, job_id)


def get_job(service: Service, job_id: UUID) -> jobs.Job:
    return service.run_query(jobs.get_job, job_id)


def list_jobs(
    service: Service, hub_id: int, status: JobStatus | None, offset: int, limit: int
) -> tuple[list[jobs.Job], int]:
    """Return one page of the hub's jobs, and the total count."""
    return service.run_query(jobs.list_jobs, hub_id, status, offset, limit)


def cancel_job(service: Service, job_id: UUID) -> jobs.Job:
    service.run_query(jobs.cancel_job, job_id)
    if (job := get_job(service, job_id)).status != "cancelled":
        raise ConflictError(f"the job has already {job.status}")
    return job


def delete_job(service: Service, job_id: UUID) -> None:
    service.run_query(jobs.delete_job, job_id)


def get_queue_status(service: Service) -> tuple[jobs.JobBacklog, int]:
    """Return the job backlog and the number of live workers."""
    with service.db.connect() as connection:
        return jobs.get_backlog(connection), queue.count_workers(connection, service.settings.stall_seconds)
