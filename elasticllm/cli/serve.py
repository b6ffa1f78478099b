"""`elasticllm serve`: workers, controller and gateway on this machine."""

import socket
from typing import Annotated, Any

import typer
import uvloop

from elasticllm.cli.flags import Devices, expand_options, parse_devices
from elasticllm.cli.logs import LogLevel, start_logging
from elasticllm.control.local import default_max_width
from elasticllm.core.checks import check_int
from elasticllm.core.options import EngineOptions
from elasticllm.core.spec import Autoscaling, Spec
from elasticllm.gateway.options import GatewayOptions
from elasticllm.gateway.server import listen, serve_http
from elasticllm.gateway.state import Gateway
from elasticllm.llm.local import LocalModel


def _scaling(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Scaling")


@expand_options
def serve(
    engine: EngineOptions,
    gateway: GatewayOptions,
    min_tp: Annotated[
        int, _scaling("The least width.", "--min-tp", "--tensor-parallel-size", "--tp", "-tp")
    ] = 1,
    max_tp: Annotated[
        int | None,
        _scaling(
            "The largest width. The GPUs, or 4 on a CPU with --worker-memory.",
            *("--max-tp", "--max-tensor-parallel-size"),
        ),
    ] = None,
    autoscale: Annotated[bool, _scaling("Follow the load, and not only `reshape`.")] = True,
    autoscale_policy: Annotated[
        str, _scaling("cost weighs measured step and link times. thresholds sees only cache usage.")
    ] = Autoscaling.policy,
    target_ttft: Annotated[
        float | None, _scaling("Seconds to the first token, for 99% of requests.")
    ] = None,
    target_tpot: Annotated[
        float | None, _scaling("A request's mean seconds between tokens, for 99% of requests.")
    ] = None,
    widen_above: Annotated[
        float, _scaling("Widen when cache usage stays above this share.")
    ] = Autoscaling.widen_above,
    widen_after: Annotated[float, _scaling("For this many seconds.")] = Autoscaling.widen_after_s,
    narrow_below: Annotated[
        float, _scaling("Narrow when usage stays below this share of the narrower cache.")
    ] = Autoscaling.narrow_below,
    narrow_after: Annotated[float, _scaling("For this many seconds.")] = Autoscaling.narrow_after_s,
    min_replicas: Annotated[int, _scaling("The fewest groups.")] = 1,
    max_replicas: Annotated[int | None, _scaling("The most groups. --min-replicas.")] = None,
    max_workers: Annotated[int | None, _scaling("The most workers, spares included.")] = None,
    spares: Annotated[int, _scaling("Workers to keep started and in no group.")] = 0,
    devices: Devices = None,
    log_level: LogLevel = "info",
) -> None:
    """Serve a model with the OpenAI API, at a width that follows the load."""
    start_logging(log_level)
    check_int("--min-tp", min_tp, 1)
    if max_tp is not None:
        check_int("--max-tp", max_tp, min_tp)
    gpus = parse_devices(devices)
    with listen(gateway.host, gateway.port) as listener:
        spec = Spec(
            engine=engine,
            min_width=min_tp,
            max_width=max(min_tp, default_max_width(engine, gpus)) if max_tp is None else max_tp,
            clamp_max_width=max_tp is None,
            min_replicas=min_replicas,
            max_replicas=max(min_replicas, 1) if max_replicas is None else max_replicas,
            lift_max_replicas=max_replicas is None,
            max_workers=max_workers,
            spares=spares,
            autoscaling=Autoscaling(
                enabled=autoscale,
                policy=autoscale_policy,
                target_ttft_s=target_ttft,
                target_tpot_s=target_tpot,
                widen_above=widen_above,
                widen_after_s=widen_after,
                narrow_below=narrow_below,
                narrow_after_s=narrow_after,
            ),
        )
        uvloop.run(_serve(LocalModel(spec, gpus, **gateway.client_options), gateway, listener))


async def _serve(model: LocalModel, options: GatewayOptions, listener: socket.socket) -> None:
    gateway = Gateway(model.client, options, reshape=model.reshape, status=model.status)
    try:
        await serve_http(gateway, listener, model.start)
    finally:
        await model.close()
