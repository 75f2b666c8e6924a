"""The worker's main loop: find the weights, load them, then take commands between steps."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from loopl_actors.protocol import wire
from loopl_actors.protocol.errors import ModelCrashedError, ModelUnavailableError
from model_worker.connection import Connection
from model_worker.weights import resolve

if TYPE_CHECKING:
    from model_worker.engine.engine import Engine

# A quick tool's result comes within this time, so other work waits that long before it starts.
_QUICK_TOOL_S = 0.05
_REPACK_AFTER_S = 0.005
_REST_AFTER_S = 10.0


def serve(connection: Connection) -> None:
    try:
        match connection.receive(None):
            case wire.Pull(id, source):
                connection.send(wire.Pulled(id, str(_resolve(source, connection))))
                connection.receive(None)
            case wire.Inspect() as command:
                path = _weights_for(command.settings, connection)
                from model_worker.inspection import inspect

                connection.send(inspect(path, command))
                connection.receive(None)
            case wire.Load(settings):
                path = _weights_for(settings, connection)
                from model_worker.engine.loading import load

                engine = load(path, settings, connection.send, connection.heartbeats)
                length, sees = engine.builder.context_length, bool(engine.builder.vision)
                connection.send(wire.Ready(str(path), length, sees))
                _work(engine, connection)
    except ModelUnavailableError as error:
        connection.send(wire.Failed(None, "unavailable", str(error)))
    except ModelCrashedError as error:
        connection.send(wire.Failed(None, "crashed", str(error)))


def _weights_for(settings: wire.Settings, connection: Connection) -> Path:
    if settings.gpu_layers:  # A missing GPU is reported before gigabytes are downloaded.
        from model_worker.engine.devices import describe_device

        describe_device(settings.gpu_layers)
    return _resolve(settings.source, connection)


def _resolve(source: str | None, connection: Connection) -> Path:
    with connection.heartbeats():
        return resolve(source, connection.send)


def _work(engine: Engine, connection: Connection) -> None:
    """Commands come first, then requests, then idle prefill, then repacking, then saving."""
    while True:
        if engine.busy:
            wait_s, task = _QUICK_TOOL_S * engine.expecting, engine.step
        elif engine.idle_prefill.pending:
            wait_s, task = _QUICK_TOOL_S, engine.start_idle_prefill
        elif engine.repacker.pending:
            wait_s, task = _REPACK_AFTER_S, engine.repacker.repack_some
        else:
            wait_s, task = _REST_AFTER_S, engine.rest
        match connection.receive(wait_s):
            case None:
                task()
            case wire.Generate(id, request):
                engine.generate(id, request)
            case wire.Prepare(request):
                engine.prepare(request)
            case wire.Cancel(id):
                engine.cancel(id)
            case wire.Forget(id, conversation, store):
                engine.forget((conversation, store))
                connection.send(wire.Done(id))
            case wire.Ping(id):
                connection.send(wire.Done(id))
            case wire.Quit():
                return engine.shut_down()
