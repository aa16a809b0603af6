"""The application factory: assembles the routers, middleware and error handlers."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI
from starlette.types import ASGIApp

from ctxrec_service import tasks  # noqa: F401 (registers the job types)
from ctxrec_service.auth import routes as keys
from ctxrec_service.auth.middleware import AuthMiddleware
from ctxrec_service.contexts import routes as contexts
from ctxrec_service.dashboard import routes as dashboard
from ctxrec_service.datasets import routes as datasets
from ctxrec_service.db.database import open_database
from ctxrec_service.errors import add_error_handlers
from ctxrec_service.evaluations import routes as evaluations
from ctxrec_service.experiments import routes as experiments
from ctxrec_service.exports import routes as exports
from ctxrec_service.http.direct_route import DirectRouteMiddleware
from ctxrec_service.http.openapi import DocumentedApp, get_openapi_document
from ctxrec_service.http.path_prefix import PathPrefixMiddleware
from ctxrec_service.http.query_string import reject_unknown_parameters
from ctxrec_service.http.request_limits import RequestLimitMiddleware
from ctxrec_service.imports import routes as imports
from ctxrec_service.interactions import routes as interactions
from ctxrec_service.items import routes as items
from ctxrec_service.jobs_api import routes as jobs
from ctxrec_service.models import routes as models
from ctxrec_service.monitoring.middleware import MonitoringMiddleware
from ctxrec_service.monitoring_api import routes as monitoring
from ctxrec_service.recommendations import routes as recommendations
from ctxrec_service.scenarios import routes as scenarios
from ctxrec_service.settings import Settings
from ctxrec_service.users import routes as users
from ctxrec_service.webhooks import routes as webhooks


class _Application(DocumentedApp):
    def build_middleware_stack(self) -> ASGIApp:
        """Omits FastAPI's outer layers: `MonitoringMiddleware` already handles every exception."""
        stack: Any = super().build_middleware_stack()
        while not isinstance(stack, MonitoringMiddleware):
            stack = stack.app
        return stack


def create_app(settings: Settings) -> FastAPI:
    """Returns the ASGI application. It connects to the database when its lifespan starts."""
    app = _Application(
        title="ctxrec",
        summary="Context-aware recommendations from timestamped events",
        version=version("ctxrec"),
        lifespan=_lifespan,
        docs_url=None,  # the dashboard serves /docs from local assets
        redoc_url=None,
        openapi_url=None,
        # Otherwise every request looks for OpenTelemetry providers.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        swagger_ui_oauth2_redirect_url=None,
        dependencies=[Depends(reject_unknown_parameters)],
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.settings = settings
    add_error_handlers(app)
    app.router.routes.extend(recommendations.direct_router.routes)
    app.router.routes.extend(interactions.direct_router.routes)
    app.include_router(recommendations.router)
    app.include_router(interactions.router)
    app.include_router(webhooks.router)
    app.include_router(items.router)
    app.include_router(datasets.router)
    app.include_router(imports.router)
    app.include_router(exports.router)
    app.include_router(users.router)
    app.include_router(contexts.router)
    app.include_router(experiments.router)
    app.include_router(scenarios.router)
    app.include_router(monitoring.router)
    app.include_router(models.router)
    app.include_router(evaluations.router)
    app.include_router(jobs.router)
    app.include_router(keys.router)
    app.router.routes.extend(dashboard.routes)
    app.add_route("/openapi.json", get_openapi_document, include_in_schema=False)
    # The middleware added last is the outermost.
    app.add_middleware(DirectRouteMiddleware, app.routes, app.exception_handlers)
    app.add_middleware(RequestLimitMiddleware, requests_max=settings.requests_max)
    app.add_middleware(AuthMiddleware, routes=app.routes)
    app.add_middleware(PathPrefixMiddleware, routes=app.routes, root_path=settings.root_path)
    app.add_middleware(MonitoringMiddleware, log_all_requests=settings.log_requests)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    """Opens the database. Each router's own lifespan runs inside this one."""
    settings: Settings = app.state.settings
    async with open_database(settings.database_url, settings.database_pool_size) as database:
        app.state.database = database
        yield
