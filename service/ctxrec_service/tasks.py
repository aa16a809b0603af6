"""Imports every module that registers a job type or a periodic task, for that side effect."""
# ruff: noqa: F401

from ctxrec_service.contexts import tasks as contexts_tasks
from ctxrec_service.datasets import tasks as datasets_tasks
from ctxrec_service.evaluations import tasks as evaluations_tasks
from ctxrec_service.experiments import tasks as experiments_tasks
from ctxrec_service.imports import tasks as imports_tasks
from ctxrec_service.items import tasks as items_tasks
from ctxrec_service.jobs import leases as jobs_leases
from ctxrec_service.jobs import queue as jobs_queue
from ctxrec_service.models import rebuild_policy as models_rebuild_policy
from ctxrec_service.models import tasks as models_tasks
from ctxrec_service.recommendations import tasks as recommendations_tasks
from ctxrec_service.users import tasks as users_tasks
