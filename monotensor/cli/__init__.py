"""The `monotensor` command: its options and help."""

import json
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from monotensor.cli.backends import backend_lines, describe_backends
from monotensor.cli.build import jobs_for, run_stages
from monotensor.cli.inputs import parse_sizes
from monotensor.cli.inspection import describe, find_artifacts, target_table
from monotensor.cli.project import build_project
from monotensor.cli.report import UsageError, reporting
from monotensor.cli.request import Request
from monotensor.cli.timing import bench_artifacts

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"monotensor {metadata.version('monotensor')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Turn a model into one native program."""


@app.command()
def specialize(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODULE:ATTRIBUTE | FILE.onnx]",
            help="An ONNX file. Or, in a module or a .py file: a function, a Module, or a class or function that "
            "builds one. Without it, the models in pyproject.toml that have changed.",
        ),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="NAME:DTYPE:SHAPE",
            help="An input, as in x:float32:batch,784. A name in the shape is a size given at run time. "
            "Other inputs are read from their annotations, or from the ONNX file, which also knows the dtype.",
        ),
    ] = None,
    sizes: Annotated[
        list[str] | None,
        typer.Option(
            "--size", "--dim", metavar="NAME=MIN..MAX", help="Bound a size, as in seq=1..512, or fix it: batch=1."
        ),
    ] = None,
    const: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Fix an input of an ONNX file: sr=16000, axes=[0,1] or mask=mask.npy."),
    ] = None,
    precision: Annotated[
        str | None, typer.Option(help="Narrow the weights: bfloat16, float16, int8, int8-weights or int4.")
    ] = None,
    backends: Annotated[
        list[str] | None, typer.Option("--backend", help="ndarray or wgpu. Several give a package each.")
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Time several tiles for each product here.")] = False,
    name: Annotated[str | None, typer.Option(help="The package's name; by default, the attribute's or file's.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to put the package in.")] = Path("build"),
    weights: Annotated[Path | None, typer.Option(help="A safetensors file to load into the Module.")] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Accept parameters that were never loaded or trained.")
    ] = False,
    training: Annotated[
        list[str] | None,
        typer.Option(metavar="ENTRY", help="Trace this entry point in training mode. A lone function's is `run`."),
    ] = None,
    no_training: Annotated[
        bool, typer.Option("--no-training", help="Keep evaluation mode, even where gradients are taken.")
    ] = False,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            help="See `monotensor targets`; by default, any CPU of this platform. Several give a folder each.",
        ),
    ] = None,
    cpu: Annotated[str | None, typer.Option(help="One chip of the target, as LLVM names it: cortex-a76.")] = None,
    features: Annotated[str | None, typer.Option(help="What the chip has or lacks besides: +sve,-lse.")] = None,
    max_ram: Annotated[str | None, typer.Option(metavar="BYTES", help="Fail if it needs more RAM, as in 128K.")] = None,
    max_flash: Annotated[str | None, typer.Option(metavar="BYTES", help="Fail if code and weights take more.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Build the models in pyproject.toml, changed or not.")] = False,
) -> None:
    """Compile a model, check it, and write it as a package for each backend and target."""
    request = Request(
        model=model or "",
        name=name,
        inputs=inputs or (),
        sizes=sizes or (),
        const=const or (),
        weights=weights,
        random_weights=random_weights,
        training=training or (),
        no_training=no_training,
        precision=precision,
        backends=backends or (),
        tune=tune,
        targets=targets or (),
        cpu=cpu,
        features=features,
        max_ram=max_ram,
        max_flash=max_flash,
        output=output,
    )
    with reporting() as report:
        if model is not None:
            run_stages(request, jobs_for(request), report)
        elif request != Request(""):
            raise UsageError("those options need a model; for the models in pyproject.toml, write them in that file")
        else:
            build_project(report, force=force)


_Folder = Annotated[Path, typer.Argument(help="An artifact, or a folder of them.")]


@app.command()
def inspect(
    folder: _Folder = Path("build"),
    as_json: Annotated[bool, typer.Option("--json", help="Print the manifests, by folder.")] = False,
) -> None:
    """Show the signatures, the target and the memory of artifacts, without running any of their code."""
    with reporting():
        found = find_artifacts(folder)
        if as_json:
            typer.echo(json.dumps({str(package): manifest for package, manifest in found.items()}, indent=2))
        else:
            typer.echo("\n\n".join("\n".join(describe(*each)) for each in found.items()))


@app.command()
def bench(
    folder: _Folder = Path("build"),
    sizes: Annotated[
        list[str] | None, typer.Option("--size", metavar="NAME=SIZE", help="A size of the inputs, as in batch=32.")
    ] = None,
    threads: Annotated[int | None, typer.Option(help="By default, as many as the process may use.")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each entry point.")] = 1,
) -> None:
    """Time each entry point of artifacts on made-up inputs: from Python, or for wasm32 under Node."""
    with reporting():
        for line in bench_artifacts(find_artifacts(folder), parse_sizes(sizes or ()), threads, seconds):
            typer.echo(line)


@app.command("backends")
def list_backends(
    as_json: Annotated[bool, typer.Option("--json", help="Print the metadata, by name.")] = False,
) -> None:
    """List the backends, each with its device or with what it needs."""
    with reporting():
        found = describe_backends()
        typer.echo(json.dumps(found, indent=2) if as_json else "\n".join(backend_lines(found)))


@app.command("targets")
def list_targets() -> None:
    """List the targets, and whether this machine can run what is built for them."""
    typer.echo("\n".join(target_table()))


def main() -> None:
    app(prog_name="monotensor")
