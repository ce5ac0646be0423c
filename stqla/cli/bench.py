"""`stqla bench`: check a cell, compare its kernels with float64, and time them."""

from argparse import ArgumentParser, Namespace
from math import prod

import torch

from stqla.capacity import require_memory
from stqla.catalog import load
from stqla.cli.options import add_pairs, positive
from stqla.ir.cell import Cell
from stqla.measure import (
    PRECISIONS,
    Accuracy,
    Shape,
    Trial,
    Work,
    clock,
    compare_with_float64,
    keep_freed_memory,
    lstm_pass,
    race,
    sizes_at,
)
from stqla.report import check

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in PRECISIONS}
LEAST_BYTES_PER_NUMBER = 2 * (8 + 2)  # a value and its gradient, in float64 and in half precision


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("cell", metavar="CELL", help="a catalog name or a path")
    add("--name", help="which cell, if the file has several")
    add(
        "--shape",
        type=positive,
        nargs=3,
        default=(256, 16, 128),
        metavar=("TIME", "BATCH", "WIDTH"),
        help="WIDTH sizes H and each space without a default (default 256 16 128)",
    )
    about = "the size of one space; may be repeated"
    add_pairs(parser, "--size", positive, "SPACE=N, such as N=16", metavar="SPACE=N", help=about)
    add("--dtype", choices=DTYPES, default="float32", help="default float32")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--threads", type=positive, metavar="N", help="CPU threads (default: PyTorch's choice)")
    add("--seconds", type=float, default=3, metavar="S", help="time spent timing (default 3)")


def run(args: Namespace) -> int:
    device = _device(args.device)
    if args.threads:
        torch.set_num_threads(args.threads)
    if device.index is not None:
        torch.cuda.set_device(device)
    shape, dtype = Shape(*args.shape), DTYPES[args.dtype]
    options = {"device": device, "dtype": dtype}
    torch.manual_seed(0)
    torch.zeros(1, device=device)  # Start the GPU now, so that it is not timed as compiling.

    start = clock()
    cell = load(args.cell, args.name)
    report = check(cell)
    _check_memory(cell, shape, dict(args.size))
    trial = Trial(cell, shape, dict(args.size), **options)
    trial.rnn.eval()(tuple(trial.inputs))
    first = clock() - start
    trial.train()
    with_gradients = clock() - start

    loops = ", ".join(loop.kind for loop in report.loops) or "none"
    sizes = ", ".join(f"{space} = {size}" for space, size in trial.sizes.items())
    _line("Cell", f"{cell.name} is {'strong' if report.strong else 'weak'}; loops: {loops}")
    _line("Shape", f"{shape.time} steps, batch {shape.batch}, {sizes}, {args.dtype}")
    _line("Runs on", f"{trial.rnn.path}, {_hardware(device)}")
    _line("First result", f"{first:.2f} s from the text, {with_gradients:.2f} s with gradients")

    accuracies = compare_with_float64(trial)
    _show_accuracies(accuracies)
    trial.rnn.train()
    faults = device.type == "cpu" and not keep_freed_memory()
    works: dict[str, Work] = {
        f"stqla {cell.name}": trial.train,
        "nn.LSTM": lstm_pass(shape, **options),
        "plain PyTorch loop": trial.reference().train,
    }
    if device.type == "cpu" and dtype.itemsize < 4:
        # On a processor with no half-precision products, this is many times faster.
        works["nn.LSTM in float32"] = lstm_pass(shape)
    for work in works.values():
        work()
    _show_times(race(works, args.seconds))
    if faults:
        print("  These times include any page faults that this system's allocator causes.")
    return 0 if all(accuracy.good for accuracy in accuracies.values()) else 1


def _check_memory(cell: Cell, shape: Shape, given: dict[str, int]) -> None:
    """The float64 loop needs the most, and runs on the CPU whatever the device."""
    sizes = sizes_at(cell, shape.width, given)
    ports = (*cell.inputs.values(), *cell.outputs.values())
    numbers = shape.time * shape.batch * sum(prod(sizes[a] for a in axes) for axes in ports)
    numbers += sum(prod(param.shape(sizes)) for param in cell.params.values())
    needed = numbers * LEAST_BYTES_PER_NUMBER
    require_memory(needed, torch.device("cpu"), f"the shape {shape}", "lower --shape or --size")


def _line(label: str, text: str) -> None:
    print(f"{label:<14}{text}", flush=True)


def _show_accuracies(accuracies: dict[str, Accuracy]) -> None:
    print(f"\n{'Against float64':<24}{'largest error':>14}{'limit':>10}")
    for name, each in accuracies.items():
        verdict = "ok" if each.good else "TOO LARGE"
        print(f"  {name:<22}{each.error:>14.1e}{each.limit:>10.0e}  {verdict}", flush=True)
    if any(each.sensitive for each in accuracies.values()):
        print("  The limit is raised: a change as small as a rounding moves float64 this much too.")
    if not all(each.finite for each in accuracies.values()):
        print("  Some float64 results are not finite on this random input, and are not compared.")


def _show_times(times: dict[str, float]) -> None:
    ours = next(iter(times.values()))
    print(f"\n{'Forward + backward':<24}{'ms':>14}{'relative':>10}")
    for name, seconds in times.items():
        print(f"  {name:<22}{1000 * seconds:>14.2f}{seconds / ours:>9.2f}x")


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{threads} thread{'s' * (threads > 1)}"


def _device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cuda", *gpus, "cpu"] if torch.cuda.is_available() else ["cpu"]
    if name is not None and name not in present:
        raise ValueError(f"there is no device {name!r} here, only {', '.join(present)}")
    return torch.device(name or present[0])
