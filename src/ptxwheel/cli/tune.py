"""Time attention's tiles and splits for a model on this GPU, and keep the fastest for later calls."""

import argparse
import contextlib
import statistics
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ptxwheel.cli import options
from ptxwheel.cli.report import FAILED, SUCCEEDED, Report, counted, format_size, table
from ptxwheel.devices import CPU
from ptxwheel.errors import ArgumentError, NoDeviceError, UnsupportedError
from ptxwheel.loader.kernel import load_kernel
from ptxwheel.progress import Progress

if TYPE_CHECKING:
    from ptxwheel.fattn.tuning import ShapeResult

_VERDICT_FIELDS = "module", "outcome", "message", "cost", "rival_cost"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", nargs="?", default="fattn", choices=["fattn"], help="the kernel to tune")
    options.add_set(parser, "describe the model, as for warm, and give heads and kv_heads too")
    parser.add_argument(
        "--device",
        type=options.device,
        help="a GPU's index, vulkan, vulkan:N or cpu (default: the current GPU)",
    )
    parser.add_argument("--arch", help="the compute capability that the CPU device acts as")
    options.add_timeout(parser, "for each process that tries the tcgen05 kernel")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")


def run(arguments: argparse.Namespace) -> Report:
    try:
        from ptxwheel.fattn.tuning import Tuner, search
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"tune needs NumPy ({error}): install ptxwheel[cu12] or ptxwheel[cu13]."
        ) from None
    options.check_timeout(arguments.timeout)
    kernel = _load(arguments)
    tuners = [Tuner(kernel, **description) for description in options.combinations(arguments.set)]
    progress = Progress(sum(len(tuner.shapes) for tuner in tuners), quiet=arguments.quiet)
    shapes: list[dict[str, Any]] = []
    with contextlib.closing(progress):
        progress.show(0, kernel.properties.name)
        for tuner in tuners:
            tuner.timeout, tuner.verdicts = arguments.timeout, tuners[0].verdicts
            for result in tuner.run():
                shapes.append(_describe(result))
                progress.show(len(shapes), kernel.properties.name)
    data = {
        "gpu": kernel.properties.name,
        "target": kernel.target,
        "table": str(tuners[0].path) if shapes else None,
        "unit": tuners[0].unit,
        "shapes": shapes,
        "too_large": sum(len(tuner.too_large) for tuner in tuners),
    }
    failed = not shapes or any(shape["wrong"] or _addon_failed(shape) for shape in shapes)
    return Report(data, _render(data, search.LARGEST_SHAPE_BYTES), FAILED if failed else SUCCEEDED)


def _load(arguments: argparse.Namespace) -> Any:
    device = arguments.device
    if arguments.arch and device != CPU:
        raise ArgumentError("tune measures a GPU of this machine, so --arch goes only with --device cpu.")
    try:
        return load_kernel(arguments.kernel, package="ptxwheel", device=device, arch=arguments.arch)
    except NoDeviceError as error:
        remedy = "tune needs the GPU that it tunes for. To try the command with none, add --device cpu."
        raise NoDeviceError(f"{str(error).splitlines()[0]}\n{remedy}", error.name) from None


def _describe(result: "ShapeResult[Any]") -> dict[str, Any]:
    default, best = (each.choice._asdict() | {"cost": each.cost} for each in (result.default, result.best))
    kind: dict[str, Any] = result.best.plan.kind._asdict()
    return kind | {
        "batch": result.shape.batch,
        "queries": result.shape.queries,
        "keys": result.shape.keys,
        "default": default,
        "best": best,
        "gain": round(result.gain, 3),
        "tried": result.tried,
        "wrong": [choice._asdict() for choice in result.wrong],
        "addons": [{name: getattr(each, name) for name in _VERDICT_FIELDS} for each in result.verdicts],
    }


def _addon_failed(shape: dict[str, Any]) -> bool:
    return any(each["outcome"] not in ("faster", "slower", "unavailable") for each in shape["addons"])


def _addon_lines(shapes: list[dict[str, Any]], unit: str) -> Iterator[str]:
    for each, verdict in ((shape, verdict) for shape in shapes for verdict in shape["addons"]):
        module, outcome, message, cost, rival_cost = map(verdict.get, _VERDICT_FIELDS)
        if outcome == "slower":
            where = "{queries} queries and {keys} keys".format(**each)
            costs = f"{cost:,.1f} {unit} against {rival_cost:,.1f}"
            yield f"Not used at {where}, because it is no faster: {module}, with {costs}."
        elif outcome == "unavailable":
            yield f"Not used, because it cannot be tried: {module}. {message}"
        elif outcome != "faster":
            yield (
                f"Not used at any shape, because it failed ({outcome}): {module}. {message} "
                "The usual kernels stay in use. Please report this as a bug."
            )


def _spell(choice: dict[str, Any]) -> str:
    splits = counted(choice["splits"], "split")
    clusters = f" in clusters of {choice['cluster']}" if choice["cluster"] > 1 else ""
    return "{module}, {rows} rows, {slots} slots, ".format(**choice) + splits + clusters


def _render(data: dict[str, Any], largest_bytes: int) -> str:
    shapes, lines = data["shapes"], []
    groups: dict[str, list[list[str]]] = {}
    for each in shapes:
        title = "{dtype}, {heads}/{kv_heads} heads of {qk_size}/{v_size} {options}".format(**each).strip()
        costs = [f"{each[which]['cost']:,.1f}" for which in ("default", "best")]
        row = [
            each["batch"],
            each["queries"],
            each["keys"],
            *costs,
            f"{each['gain']:.2f}x",
            _spell(each["best"]),
        ]
        groups.setdefault(title, []).append(row)
    for title, rows in groups.items():
        header = "Batch", "Queries", "Keys", f"Before, {data['unit']}", "After", "Gain", "Fastest"
        lines += [f"{title}:", table(header, rows), ""]
    if shapes:
        gain = statistics.geometric_mean(each["gain"] for each in shapes)
        lines.append(
            f"Tuned {counted(len(shapes), 'shape')} on {data['gpu']}, for a mean gain of {gain:.2f}x."
        )
        lines.append(f"Later calls use {data['table']}")
    else:
        lines.append("There was no shape to tune. Check batch, queries, context and prefill.")
    if data["too_large"]:
        count = counted(data["too_large"], "shape")
        lines.append(f"Left to the planner: {count} with more than {format_size(largest_bytes)} of tensors.")
    for each in shapes:
        where = "batch {batch}, {queries} queries and {keys} keys".format(**each)
        lines += [
            f"Not used, because its result differs from the default's: {_spell(choice)}, at {where}. "
            "Please report this as a bug."
            for choice in each["wrong"]
        ]
    return "\n".join([*lines, *_addon_lines(shapes, data["unit"])])
