"""What the GPU benchmark does, the most wanted first, so that a run cut short has the best part."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks import cases
from benchmarks.cases import Case
from benchmarks.contenders import COMPILED, PYG
from benchmarks.gpu_run import Run
from benchmarks.models.definitions import CITATIONS, MODELS
from benchmarks.models.training import FLOOR

STAGES = ("check", "layers", "large", "models", "sweep", "compiled", "tests")
SWEPT_GRAPHS = ("tolokers", "arxiv-like")
Job = Callable[[], str]


def _layer_jobs(run: Run, chosen: list[Case]) -> Iterator[tuple[str, Job]]:
    for case in chosen:
        yield str(case), partial(run.layer, case, [PYG, "scatter", *(["Turbo-GNN"] if case in cases.GPU_WIDE else [])])
        if run.device.type == "cuda":
            yield f"kernels of {case}", partial(run.kernels, case)
            if case == Case(case.graph) and case.graph in cases.LARGE_GRAPHS:
                yield f"a two-layer GAT on {case.graph}", partial(run.model_memory, case)


def _stage(run: Run, stage: str) -> Iterator[tuple[str, Job]]:
    on_gpu, only, toy = run.device.type == "cuda", run.arguments.only, run.arguments.toy
    small = [case for case in (cases.GPU_TOY if toy else cases.GPU + cases.GPU_WIDE) if only in str(case)]
    large = [case for case in small if case.graph in cases.LARGE_GRAPHS]
    small = [case for case in small if case not in large]
    models = [name for name in ([CITATIONS.name] if toy else MODELS) if only in name]
    match stage:
        case "check":
            if on_gpu:
                yield "copy bandwidth", run.bandwidth
            if not run.arguments.skip_tests:
                yield "a short test", partial(run.tests, "test_cuda.py", "auto")
        case "layers":
            if on_gpu and small:
                yield "compilation", partial(run.precompile, small, "triton")
            yield from _layer_jobs(run, small)
        case "large":
            yield from _layer_jobs(run, large)
        case "models":
            yield from ((name, partial(run.model, name, [PYG, FLOOR])) for name in models)
        case "sweep" if on_gpu:
            swept = small[:1] if toy else [c for c in small if c.graph in SWEPT_GRAPHS and c.edges == "seen"]
            yield from ((str(case), partial(run.sweep, case)) for case in swept)
        case "compiled":
            layers = [case for case in small + large if case not in cases.GPU_WIDE]
            if on_gpu and layers:
                yield "compilation", partial(run.precompile, layers, COMPILED)
            yield from ((str(case), partial(run.layer, case, [COMPILED])) for case in layers)
            yield from ((name, partial(run.model, name, [COMPILED])) for name in models)
        case "tests" if not run.arguments.skip_tests:
            yield "all on CUDA", partial(run.tests, "", "cuda")


def jobs(run: Run) -> dict[str, Job]:
    """By name, in order."""
    stages = [stage for stage in STAGES if stage in run.arguments.stages]
    return {f"{stage}: {name}": job for stage in stages for name, job in _stage(run, stage)}
