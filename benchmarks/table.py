"""Every suite: what it measures, its cases, its peers and its targets.

Shapes are (time, batch, width), and a speed-up is the peer's time over stqla's. Unless a suite says
otherwise, it times a forward and backward pass in float32. `each` is a target for every case, and
`mean` one for their geometric mean.
"""

from functools import partial
from itertools import product
from math import inf

from stqla import catalog
from stqla.measure import Shape

from . import peers
from .contest import contest
from .peers import gpu_memories, gpu_scans, gpu_slstm
from .results import at_least, at_most
from .runner import Suite, grid
from .suites import (
    calls,
    compare,
    compiling,
    gpu,
    launches,
    layers,
    machines,
    memory,
    paths,
    shipping,
    spellings,
    training,
)

speed_up = partial(at_least, "speed-up")


def against(peers_of):
    return partial(contest, peers_of)


def shapes(times, batches, widths):
    return [Shape(time, batch, width) for width, batch, time in product(widths, batches, times)]


def one_each(**shapes):
    return [{"cell": cell, "shape": Shape(*shape)} for cell, shape in shapes.items()]


SHAPES = [Shape(512, 8, 256), Shape(128, 16, 512), Shape(32, 32, 1024)]
CLASSICAL = ["lstm", "gru"]
STRONG = sorted(peers.STRONG.keys() - {"gates", "mingru_positive"})
SAMPLE = ["tlstm", "lstm", "mamba", "gla_heads"]  # one for each way that loops are compiled
AUDIO, STEP = Shape(48_000, 16, 1), Shape(1, 1, 64)
CHECKING_MS = {
    "the command": 1000,
    "a catalog cell": 10,
    "200 equations": 1000,
    "2,000 equations": 10_000,
}

# The figures of the manual. They run by default, with those of the README first.
MANUAL = {
    "dense": Suite(
        "Cells with a matrix on their loop, against the fastest peer.",
        grid(cell=[*CLASSICAL, "lnlstm"], shape=SHAPES)
        + grid(
            cell=["mgu", "janet", "ugrnn", "ran", "multiplicative_lstm"], shape=SHAPES, rare=True
        ),
        against(peers.everyone),
        [speed_up(each=1.05, mean=1.6, cell="lstm")],
    ),
    "strong": Suite(
        "Strong cells, against the fastest peer.",
        grid(cell=STRONG, shape=SHAPES) + grid(cell="mingru_positive", shape=SHAPES, rare=True),
        against(peers.everyone),
        [speed_up(each=1.1, mean=2.5, by="cell")],
    ),
    "matrix": Suite(
        "Layers with a matrix state, against the fastest peer.",
        grid(cell=[*peers.MATRIX], shape=[Shape(1024, 2, 256), Shape(256, 2, 1024)]),
        against(peers.everyone),
    ),
    "small_training": Suite(
        "Small dense cells, against the fastest peer.",
        grid(
            cell=CLASSICAL,
            shape=[
                Shape(time, batch, width)
                for time, batch in [(2048, 1), (1024, 8), (256, 64)]
                for width in (8, 20, 40, 64)
            ],
        ),
        against(peers.compiled),
        [speed_up(each=2, mean=2)],
    ),
    "language": Suite(
        "Layers of language models, against their authors' packages.",
        grid(cell=[*peers.language.PEERS], shape=Shape(512, 1, 1024)),
        against(peers.of_authors),
        [speed_up(each=2, by="cell")],
    ),
    "liquid": Suite(
        "Liquid and spiking networks, against their authors' packages.",
        one_each(
            cfc=(128, 64, 64), ltc=(64, 32, 32), rsynaptic=(100, 32, 256), dale=(200, 32, 128)
        ),
        against(peers.of_authors),
        [speed_up(each=2, mean=5)],
    ),
    "hydrology": Suite(
        "Hydrological models, against their authors' packages.",
        one_each(ealstm=(270, 64, 256), mclstm=(365, 32, 64), hbv=(730, 100, 16)),
        against(peers.of_authors),
        [speed_up(each=2, mean=5)],
    ),
    "streams": Suite(
        "A call from NumPy to a frozen stream, against ONNX Runtime and OpenVINO on one thread.",
        grid(cell=CLASSICAL, shape=shapes([1, 16, 64, 512], [1], [16, 32, 64, 128, 256])),
        shipping.streams,
        [speed_up(each=1, mean=3), speed_up(each=2, within_L2=True)],
    ),
    "wide_streams": Suite(
        "The same for wide layers. int8 is against ONNX Runtime's int8, which has no GRU.",
        grid(cell=CLASSICAL, weights="float32", shape=shapes([1, 16, 64], [1], [512, 1024]))
        + grid(
            cell="lstm",
            weights=["bfloat16", "int8"],
            shape=shapes([1, 16, 64], [1], [256, 512, 1024]),
        ),
        shipping.streams,
        [
            speed_up(each=1, weights="float32"),
            speed_up(each=1.3, mean=1.3, weights="int8"),
            at_most("error ratio", 1, weights="int8"),
        ],
    ),
    "overhead": Suite(
        "A call from NumPy to a stream that does next to nothing.",
        grid(),
        shipping.overhead,
        [at_most("µs", 3)],
    ),
    "small_inference": Suite(
        "Inference of small dense cells on one thread, against ONNX Runtime's own operator. The "
        "figures against RTNeural come from a build outside this project: see the manual.",
        grid(
            cell=CLASSICAL,
            inputs=[1, "the width"],
            shape=shapes([4096], [1], [8, 16, 24, 32, 48, 64]),
        ),
        layers.small_inference,
        [
            speed_up(mean=4.5),
            speed_up(each=3, width=range(1, 49)),
            at_least("against RTNeural", each=1, mean=2, inputs=1),
        ],
    ),
    "tlstm": Suite(
        "T-LSTM against `nn.LSTM`, which is another cell.",
        grid(cell="tlstm", shape=SHAPES),
        layers.against_lstm,
        [speed_up(each=1.35, mean=2.2)],
    ),
    "autocast": Suite(
        "Under bfloat16 autocast, against `nn.LSTM` in its fastest precision.",
        grid(cell=["lstm", "tlstm"], shape=SHAPES),
        layers.autocast,
        [speed_up(each=1.4, mean=1.7, cell="lstm"), speed_up(each=2, mean=2.4, cell="tlstm")],
    ),
    "gates": Suite(
        "T-LSTM's gates and recurrence without its products, against the fastest peer.",
        grid(cell="gates", shape=SHAPES),
        against(peers.everyone),
        [speed_up(each=1.1, mean=5)],
    ),
    "floor": Suite(
        "A layer's time over PyTorch's for its matrix products alone.",
        grid(cell=["tlstm", "mingru", "sru", *CLASSICAL], shape=[Shape(512, 16, 128), *SHAPES]),
        layers.floor,
        [at_most("ratio", 1.2, by="cell")],
    ),
    "chunks": Suite(
        "Linear memories alone, against chunked forms and against stqla's own stepwise kernels.",
        [
            {"cell": cell, "head": head, "shape": Shape(*shape)}
            for cell in peers.RECURRENCES
            for head, shape in {
                64: (8192, 1, 128),
                128: (1024, 2, 256),
                256: (512, 1, 1024),
            }.items()
        ],
        layers.chunks,
        [speed_up(each=3, mean=4), at_least("against steps", each=1, mean=2)],
    ),
    "filters": Suite(
        "Filters, against `torchlpc`, SciPy and `filterpy`.",
        grid(cell=["allpole", "biquad"], mode=["training", "inference"], shape=AUDIO)
        + grid(cell="kalman", mode="inference", shape=Shape(500, 16, 8)),
        layers.filters,
        [at_least("against torchlpc", 2, by="mode", cell=cell) for cell in ("allpole", "biquad")],
    ),
    "steps": Suite(
        "Single steps and short calls of an LSTM, given its state, with gradients off.",
        grid(call="step", shape=[STEP, Shape(1, 1, 256)])
        + grid(call="from_torch", shape=[STEP, Shape(8, 1, 32)]),
        calls.steps,
        [at_most("stqla, µs", 40, by="shape", call="from_torch")],
    ),
    "paths": Suite(
        "Speed-ups over the reference back end, for cells, sizes and options drawn at random. "
        "Streams and C are against its plain call on one thread. Under `torch.compile` it stays "
        "eager, as its unrolled loop takes minutes to compile.",
        grid(seed=0),
        paths.paths,
        [at_least("worst", 1)],
    ),
    "masks": Suite(
        "The share of time that lengths and resets add.",
        grid(cell=["tlstm", "lstm"], shape=SHAPES[0]),
        calls.masks,
    ),
    "delays": Suite(
        "A step of `y = x + 0.5 * x[t-D]` or `y[t-D]`, at width 8 and batch 1.",
        grid(delayed=["x", "y"]),
        calls.delays,
        # No growth, with room for a delay line that no longer fits the caches.
        [at_most("growth", 1.5, by="delayed")],
    ),
    "spellings": Suite(
        "The time of a cell that uses a construct, over that of the same cell without it.",
        grid(
            construct=[*spellings.PAIRS], mode=["training", "inference"], shape=Shape(256, 16, 256)
        )
        + grid(construct=[*spellings.PAIRS], mode="step", shape=STEP),
        spellings.spellings,
        [at_most("ratio", 1.05, by="construct")],
    ),
    "plain_c": Suite(
        f"The time of the C over a frozen stream's, built with `{' '.join(shipping.FLAGS)}`.",
        grid(cell=CLASSICAL, inputs=1, width=[12, 20, 40])
        + [{"cell": "lstm", "inputs": width, "width": width} for width in (64, 128, 256)]
        + grid(cell=["gru", "tlstm", "mamba", "gated_deltanet"], inputs=128, width=128),
        shipping.plain_c,
        [
            *(at_most(compiler, each=1.15, mean=1.15) for compiler in shipping.COMPILERS),
            at_least("against RTNeural", mean=2, inputs=1),
        ],
    ),
    "microcontroller": Suite(
        f"The bytes of the C with one input, built with `{' '.join(shipping.CORTEX_M4)}`.",
        [
            {"cell": cell, "width": width}
            for cell, width in [("gru", 8), ("lstm", 20), ("lstm", 64), ("gru", 128), ("mamba", 16)]
        ],
        shipping.microcontroller,
    ),
    "exported": Suite(
        "A step of a loop that was exported at 8 steps, against ONNX Runtime's own operator.",
        grid(cell=CLASSICAL, shape=[Shape(256, 1, 32), Shape(256, 1, 256), Shape(256, 16, 256)]),
        shipping.exported,
    ),
    "memory": Suite(
        "The rise in a fresh process's peak during one call.",
        grid(cell="lstm", mode=["training", "inference"], shape=SHAPES[0])
        + grid(cell="mamba", mode="training", shape=SHAPES[0]),
        memory.memory,
    ),
    "dropped": Suite(
        "The memory that stays after a module has been trained, dropped and collected.",
        grid(cell="lstm"),
        memory.dropped,
        [at_most("MB kept for each", 0.1)],  # Less is lost in what the allocator holds anyway.
    ),
    "startup": Suite(
        "The time from a cell's text to its first gradient, after the imports.",
        grid(cell=["tlstm", "lstm", "mamba"]),
        compiling.startup,
        [at_most("second process, s", 0.15)],
    ),
    "compiling": Suite(
        "The same for large cells, in a fresh process with no cache.",
        grid(kind=[*compiling.KINDS]),
        compiling.compiling,
        [at_most("gradient, s", 5, equations=200), at_most("growth", 1, equations=200)],
    ),
    "checking": Suite(
        "Parsing, judging, and writing the proof as text and as JSON.",
        grid(work=[*CHECKING_MS]),
        compiling.checking,
        [at_most("ms", ms, work=work) for work, ms in CHECKING_MS.items()],
    ),
    "machines": Suite(
        f"A gradient over {machines.TICKS} ticks of a machine with {machines.WEIGHTS:,} weights.",
        grid(machine=[*machines.MACHINES]),
        machines.machines,
        [at_most("seconds", 1)],
    ),
}


def reference_cases():
    """Each cell takes each option and each odd shape in one mode, and the other modes are rare."""
    usual, modes = Shape(48, 8, 64), ["training", "inference", "step"]
    options = "lengths", "resets", "two directions", "bfloat16", "torch.compile", "one thread"
    variants = [*product(options, [usual]), ("", Shape(2, 1, 16)), ("", Shape(33, 3, 67))]
    for index, cell in enumerate(catalog.names()):
        yield from grid(cell=cell, mode=modes, option="", shape=usual)
        for turn, (option, shape) in enumerate(variants, index):
            # A single step has no length and no direction.
            possible = modes[:2] if option in ("lengths", "two directions") else modes
            for mode in possible:
                rare = mode != possible[turn % len(possible)]
                yield {"cell": cell, "mode": mode, "option": option, "shape": shape, "rare": rare}


USUAL, LONG = Shape(128, 8, 256), Shape(2048, 2, 64)

# These run on the CPU too, but only if they are named.
ON_REQUEST = {
    "reference": Suite(
        "Every cell and option, against the reference back end. Under `torch.compile` the "
        "reference stays eager, as its unrolled loop takes minutes to compile.",
        [*reference_cases()],
        calls.reference,
        [speed_up(each=1, by="mode"), speed_up(each=1, by="option")],
    ),
    "scaling": Suite(
        "How time and peak memory grow with ten times the length or the batch, whichever is worse.",
        grid(cell=SAMPLE, shape=Shape(256, 8, 128))
        + grid(cell=[*peers.RECURRENCES], shape=Shape(512, 2, 256))
        + grid(cell=[*catalog.names()], shape=Shape(256, 8, 128), rare=True),
        memory.scaling,
        [at_most("time grows", 11), at_most("memory grows", 11)],
    ),
    "launches": Suite(
        "The host's time for a call on a GPU, without the driver's and cuBLAS's. It needs no GPU.",
        grid(cell="mingru", mode=["inference", "training", "step"])
        + grid(cell="lstm", mode="step")
        + grid(cell="tlstm", mode="training"),
        launches.launches,
        [
            at_most("host, µs", 37.5, cell="mingru", mode="inference"),
            at_most("host, µs", 155, cell="mingru", mode="training"),
        ],
    ),
    "alphabet": Suite(
        "A machine's tick with 2,000 distinct symbols, over one with 2.", grid(), machines.alphabet
    ),
    "example": Suite(
        "`examples/overdrive.py`, from training to built C.",
        grid(),
        shipping.example,
        [at_most("seconds", 120)],
    ),
    "trainer": Suite(
        "The share of a step of `stqla train` outside the model's passes and the optimiser.",
        grid(cell=["tlstm", "lstm"], model="the defaults")
        + grid(cell="tlstm", model="width 46, one-hot"),
        training.trainer,
        [at_most("overhead, %", 10)],
        seconds=inf,
    ),
    "war_and_peace": Suite(
        "Three classical cells and their typed forms, trained on `--text`, in nats per byte. Each "
        "has a short trial at three learning rates, and one long run at the best.",
        grid(),
        training.war_and_peace,
        seconds=inf,
    ),
    "compare": Suite(
        "This checkout's time over that of `--against`. `ratio` is the smaller of the other two.",
        grid(cell=[*catalog.names(), "gla_heads"], mode="training", shape=USUAL)
        + grid(cell=SAMPLE, mode="training", shape=[LONG, Shape(32, 16, 1024), Shape(256, 64, 64)])
        + grid(cell=SAMPLE, mode="inference", shape=[USUAL, LONG, Shape(8, 1, 64)])
        + grid(cell=SAMPLE, mode="step", shape=STEP)
        + grid(cell=SAMPLE[:2], mode="training", shape=USUAL, option=["lengths", "resets"]),
        compare.compare,
        [at_most("ratio", each=compare.ALLOWED, mean=compare.ALLOWED)],
        strict=True,
    ),
}

GpuSuite = partial(Suite, seconds=1800)
DTYPES = ["float32", "bfloat16"]
HEADS, TOKENS = [128, 64, 256], [Shape(time, 16_384 // time, 2048) for time in (2048, 512, 8192)]

# The targets are for an H100. Times are in ms.
GPU = {
    "check": GpuSuite(
        "The quick tests marked `gpu`: results against float64.",
        grid(),
        gpu.check,
        [at_most("exit status", 0)],
        strict=True,
    ),
    "bandwidth": GpuSuite(
        "minGRU's gates and recurrence. Forward must move 3 tensors and backward 5; checkpoints do "
        "not count. Rates are shares of a copy's, which counts bytes read and written.",
        grid(
            shape=[Shape(2048, 64, 1024), Shape(512, 256, 2048), Shape(4096, 32, 1536)],
            dtype=DTYPES,
        ),
        gpu.bandwidth,
        [at_least("forward", 0.8), at_least("backward", 0.8)],
    ),
    "layers": GpuSuite(
        "Speed-ups over cuDNN's LSTM in float32. Both sides use TF32, except under `default`, "
        "where only cuDNN does.",
        grid(shape=shapes([512, 256, 128, 64, 32], [8, 16, 32, 64, 128, 256], [320])),
        gpu.layers,
        [
            at_least(f"{cell} inference", bound, **where)
            for cell in ("qrnn", "tlstm")
            for bound, where in [(17, {"shape": Shape(512, 8, 320)}), (2, {})]
        ],
    ),
    "graphs": GpuSuite(
        "Matrix states with TF32: as called, and in a CUDA graph.",
        grid(cell=["mamba", "gla", "deltanet"], shape=Shape(256, 32, 512)),
        gpu.graphs,
    ),
    "scans": GpuSuite(
        "minGRU's gates and recurrence, against libraries of scans in their own layouts. `whole` "
        "and `split` force a schedule, and `stqla` is the one that it chooses.",
        # The longest come first, since one peer's backward reads out of bounds below 2,048 steps.
        grid(
            shape=[
                Shape(time, batch, 1024)
                for time, batch in product((65_536, 8192, 1024, 128), (1, 8, 64, 256))
                if time * batch <= 2**19
            ],
            dtype=DTYPES,
        ),
        partial(gpu.against_libraries, gpu_scans.ScanSides),
        [speed_up(each=2)],
    ),
    "cudnn": GpuSuite(
        "LSTM and GRU against cuDNN. In float32 both sides use TF32.",
        grid(
            cell=CLASSICAL,
            dtype=["float16", "float32"],
            shape=shapes([256], [16, 64], [32, 64, 128, 256, 512, 1024]),
        ),
        gpu.cudnn,
        [speed_up(each=2, width=range(1, 129)), speed_up(each=1, width=range(129, 1025))],
    ),
    "flashrnn": GpuSuite(
        "sLSTM's recurrence in bfloat16, against each back end of FlashRNN that takes its heads.",
        grid(head=[64, 32, 128, 192, 768], shape=shapes([1024], [16, 64], [768])),
        partial(gpu.against_libraries, gpu_slstm.SLSTMSides),
        [speed_up(each=1)],
    ),
    "invented": GpuSuite(
        "Cells with no vendor's kernel, against a PyTorch loop in a CUDA graph, with TF32.",
        grid(cell=["lnlstm", "mut1"], shape=shapes([256], [64], [32, 64, 128, 256, 512])),
        gpu.invented,
        [speed_up(each=5)],
    ),
    "recurrences": GpuSuite(
        "Linear memories alone in bfloat16, against flash-linear-attention.",
        grid(head=HEADS, cell=[*gpu_memories.RECURRENCES], shape=TOKENS),
        partial(gpu.against_libraries, gpu_memories.RecurrenceSides),
        [speed_up(each=1)],
    ),
    "blocks": GpuSuite(
        "Their whole layers in bfloat16, against flash-linear-attention and `mamba-ssm`.",
        grid(head=HEADS, model=[m for m in gpu_memories.LAYERS if m != "Mamba-1"], shape=TOKENS),
        partial(gpu.against_libraries, gpu_memories.LayerSides),
        [speed_up(mean=1.5)],
    ),
    "mamba": GpuSuite(
        "Mamba-1, which has no chunked form, in bfloat16 against `mamba-ssm`.",
        grid(head=16, model="Mamba-1", shape=TOKENS),
        partial(gpu.against_libraries, gpu_memories.LayerSides),
        [speed_up(each=1)],
    ),
}
# What the name `gpu` runs, within ten minutes: each suite, and the second by which it must end.
QUICK_GPU = {"check": 210, "bandwidth": 240, "layers": 320, "graphs": 360, "scans": 540}

SUITES = MANUAL | ON_REQUEST | GPU
