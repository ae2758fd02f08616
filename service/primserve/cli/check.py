"""The `check` command."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

import primserve
from primserve import formats
from primserve.bench.agreement import Verdict, judge
from primserve.bench.oracle import Oracle, OracleError, Setting
from primserve.cli.options import INPUTS_HELP, ModelPath, Sizes, parse_sizes, read_inputs
from primserve.cli.tables import describe_shapes
from primserve.native import Array
from primserve.serving import layout
from primserve.serving.config import Config

_CANNOT_RUN, _DIFFERS, _NOT_COMPARED = 1, 3, 4

# Further samples are tried only to find one on which both engines give something to compare.
_MOST_COMPARISONS = 4

# A loop that waits for an end token may never see one in noise. A run passes a checkpoint for each
# iteration, and otherwise so rarely that this many take minutes.
_MOST_CHECKPOINTS = 4096

_HINT = "The inputs were made up: set sizes with --dim NAME=SIZE, or give real ones with --inputs."


@dataclass
class _Trial:
    """Inputs that we could run."""

    inputs: dict[str, Array]
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    # Why the other engine gave no answer.
    failure: str = ""

    @property
    def compared(self) -> list[Verdict]:
        return [each for each in self.verdicts.values() if each.difference is not None]


def _model_files(path: Path) -> list[Path]:
    """The file of each model's latest version, as `serve` would choose them."""
    files = []
    for source in layout.find_models([path]).values() if path.is_dir() else ():
        config, versions = Config(source.folder, None, None), source.versions()
        files.append(config.model_file(versions[config.choose_versions(versions, False)[-1]]))
    return files or [formats.find_model_file(path)]


def _made_up_inputs(model: primserve.Model, given: dict[str, int]) -> Iterator[dict[str, Array]]:
    """An integer may be a length or an index, and a float may go into a root or a logarithm."""
    for sizes in model.sampler.trial_sizes(given):
        yield model.sampler.random(sizes)
        yield model.sampler.random(sizes, positive=True)
        if any(info.dtype[0] in "sub" for info in model.inputs):
            yield model.sampler.random(sizes, positive=True, integer=0)


def _run_briefly(model: primserve.Model, inputs: dict[str, Array]) -> dict[str, Array]:
    passed = itertools.count()

    def checkpoint() -> None:
        if next(passed) > _MOST_CHECKPOINTS:
            raise primserve.InputError(f"it had not ended after {_MOST_CHECKPOINTS} steps")

    return model.run(inputs, checkpoint=checkpoint)


def _best_trial(
    model: primserve.Model,
    given: dict[str, Array] | None,
    sizes: dict[str, int],
    oracle: Oracle,
    setting: Setting | None,
    tolerance: float,
) -> _Trial:
    """Raises the first sample's error if we can run none."""
    errors, trials = [], []
    for inputs in _made_up_inputs(model, sizes) if given is None else [given]:
        try:
            outputs = _run_briefly(model, inputs) if given is None else model.run(inputs)
        except primserve.InputError as error:
            errors.append(primserve.InputError(f"On {describe_shapes(inputs)}: {error}"))
            continue
        trials.append(trial := _Trial(inputs))
        if setting is None:
            trial.failure = "it is not installed (pip install onnxruntime)"
            break
        try:
            trial.verdicts = judge(outputs, model.labels, inputs, oracle, setting, tolerance)
        except OracleError as error:
            trial.failure = f"it could not run the model: {error}"
        is_whole = trial.verdicts and len(trial.compared) == len(trial.verdicts)
        if is_whole or any(each.differs for each in trial.compared):
            return trial
        if len(trials) == _MOST_COMPARISONS:
            break
    if not trials:
        raise errors[0]
    return max(trials, key=lambda each: (len(each.compared), not each.failure))


def _report(trial: _Trial, other: str) -> int:
    if not trial.compared:
        reason = trial.failure or "no output has a value to compare"
        typer.echo(f"difference from {other}: unknown, since {reason}")
    else:
        worst = max(trial.compared, key=lambda each: (each.differs, each.difference))
        typer.echo(
            f"difference from {other}: {worst.difference:.1e} ({worst.allowed:.2g} is allowed)"
        )
    for name, each in trial.verdicts.items():
        if each.difference is None:
            typer.echo(f"  {name!r} was not compared: {each.note}")
        elif each.differs:
            typer.echo(
                f"  {name!r} differs by {each.difference:.1e}{each.note and ': '}{each.note}"
            )
        elif each.note:
            typer.echo(f"  {name!r} agrees: {each.note}")
    if not trial.compared:
        return _NOT_COMPARED
    return _DIFFERS if any(each.differs for each in trial.compared) else 0


def _load(path: Path) -> primserve.Model | None:
    """Or says all that stands in the way."""
    ops = formats.list_ops(path)
    try:
        model = primserve.load(path)
    except primserve.ModelError as error:
        obstacles = Counter(kind for kind, is_supported in ops if not is_supported)
        unsupported = obstacles.total()
        if path.suffix.lower() == ".onnx":
            from primserve.formats.onnx.obstacles import list_obstacles  # slow to import

            unsupported, obstacles = list_obstacles(path)
        typer.echo(f"ops: {len(ops)}, of which {unsupported} are unsupported")
        for obstacle, count in obstacles.most_common():
            typer.echo(f"  {obstacle}: {count}")
        typer.echo(f"runs: no. {error}")
        return None
    typer.echo(f"ops: {len(ops)}, of which 0 are unsupported")
    return model


def _check_file(path: Path, sizes: dict[str, int], inputs: Path | None, tolerance: float) -> int:
    if not (model := _load(path)):
        return _CANNOT_RUN
    setting: Setting | None = "plain" if find_spec("onnxruntime") else None
    other = "ONNX Runtime"
    if path.suffix.lower() != ".onnx":  # no other engine reads it
        setting, other = "portable", "our portable kernels"
    try:
        given = read_inputs(inputs, model) if inputs else None
        with Oracle(path) as oracle:
            trial = _best_trial(model, given, sizes, oracle, setting, tolerance)
    except primserve.InputError as error:
        typer.echo(f"runs: no. {error}")
        status = _CANNOT_RUN
    else:
        # Packed texts have no batch axis, and always share a run.
        spec = model.description.spec
        is_packed = spec and (spec.is_packed or spec.kind == "generate")
        obstacle = None if is_packed else model.batching_obstacle
        typer.echo(f"runs: yes, on {describe_shapes(trial.inputs)}")
        typer.echo(f"requests can be batched: {f'no, {obstacle}' if obstacle else 'yes'}")
        status = _report(trial, other)
    if status and setting and not inputs:
        free = {size: None for info in model.inputs for size in info.shape if isinstance(size, str)}
        typer.echo(_HINT + (f" The free dimensions are {', '.join(free)}." if free else ""))
    return status


def check(
    path: ModelPath,
    sizes: Sizes = None,
    inputs: Annotated[
        Path | None, typer.Option(help=f"{INPUTS_HELP} Default: random values.")
    ] = None,
    tolerance: Annotated[
        float,
        typer.Option(
            min=0, help="The difference to allow, as a share of an output's largest value."
        ),
    ] = 1e-3,
) -> None:
    """Tell whether a model works, or each in a repository.

    The status is 1 if not, 3 if ONNX Runtime disagrees, and 4 if nothing could be compared.
    """
    given, files, statuses = parse_sizes(sizes), _model_files(path), set()
    for file in files:
        if path not in (file, file.parent) or len(files) > 1:
            typer.echo(f"{file}:")
        try:
            statuses.add(_check_file(file, given, inputs, tolerance))
        except primserve.ModelError as error:
            typer.echo(f"runs: no. {error}")
            statuses.add(_CANNOT_RUN)
    raise typer.Exit(min(statuses - {0}, default=0))
