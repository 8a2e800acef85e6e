"""Running a different job on each GPU."""

from mirrored.experiments.job import Job, JobError
from mirrored.experiments.pool import Pool
from mirrored.experiments.sharing import share
from mirrored.experiments.timeline import Timeline

__all__ = ["Job", "JobError", "Pool", "Timeline", "share"]
