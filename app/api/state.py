"""The objects that all requests to one application share."""

from dataclasses import dataclass, field

from fastapi import FastAPI

from hubscore.app.service.context import Service
from hubscore.app.service.executor import RequestExecutor
from hubscore.app.store.events import JobEvents


@dataclass
class AppState:
    service: Service
    events: JobEvents
    executor: RequestExecutor = field(init=False)  # set at startup, with its process pool


def get_state(app: FastAPI) -> AppState:
    state: AppState = app.state.context
    return state
