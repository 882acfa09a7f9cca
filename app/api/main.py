"""The ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Depends, FastAPI
from fastapi_offline import FastAPIOffline
from starlette.middleware.gzip import GZipMiddleware

from hubscore.app import VERSION
from hubscore.app.api import errors, openapi
from hubscore.app.api.middleware import RequestMiddleware
from hubscore.app.api.request_body import remove_orphaned_spool_files
from hubscore.app.api.routes import (
    analyses,
    data,
    health,
    history,
    hubs,
    jobs,
    observations,
    pages,
    predevals,
    pushes,
    results,
    sign_in,
    submissions,
    tokens,
)
from hubscore.app.api.state import AppState, get_state
from hubscore.app.api.table_responses import MEDIA_TYPES
from hubscore.app.cache import Cache
from hubscore.app.pages.assets import preload_assets
from hubscore.app.service.context import Service
from hubscore.app.service.executor import RequestExecutor, create_process_pool
from hubscore.app.settings import Settings
from hubscore.app.store.db import Database
from hubscore.app.store.events import JobEvents


@asynccontextmanager
async def _manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
    remove_orphaned_spool_files()
    state = get_state(app)
    with create_process_pool(state.service.settings) as pool:
        state.executor = RequestExecutor(state.service, pool)
        listener = asyncio.create_task(state.events.listen())
        asyncio.get_running_loop().run_in_executor(None, preload_assets)
        yield
        listener.cancel()


def create_app(settings: Settings, db: Database) -> FastAPI:
    app = FastAPIOffline(
        title="hubscore",
        version=VERSION,
        description="Model importance, ensemble subsets and scores for forecast hubs.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        lifespan=_manage_lifespan,
    )
    app.state.context = AppState(Service(settings, db, Cache(settings.cache_bytes)), JobEvents(db.conninfo))
    hub_modules = (hubs, observations, tokens, data, pushes, submissions, history, predevals)
    for module in (health, *hub_modules, jobs, analyses, results):
        app.include_router(module.router, dependencies=[Depends(openapi.reject_unknown_parameters)])
    app.include_router(pages.router)
    app.include_router(sign_in.router)
    errors.install_error_handlers(app)
    app.add_middleware(GZipMiddleware, compresslevel=1, exclude_content_types=(MEDIA_TYPES["parquet"], "image/png"))
    app.add_middleware(RequestMiddleware)
    document = openapi.build_openapi_document(app)
    app.openapi = lambda: document  # type: ignore[method-assign]
    return app
