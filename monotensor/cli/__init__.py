"""The `monotensor` command: its options and help."""

from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from monotensor.artifacts.processor import PORTABLE
from monotensor.cli.build import Request, run_stages
from monotensor.cli.report import reporting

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
        str,
        typer.Argument(
            metavar="MODULE:ATTRIBUTE",
            help="In a module or a .py file: a function, a Module, or a class or function that builds one.",
        ),
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="NAME:DTYPE:SHAPE",
            help="An input, as in x:float32:batch,784. A name in the shape is a size given at run time. "
            "Other inputs are read from their annotations.",
        ),
    ] = None,
    sizes: Annotated[
        list[str] | None,
        typer.Option("--size", metavar="NAME=MIN..MAX", help="Bound a size, as in seq=1..512, or fix it: batch=1."),
    ] = None,
    backend: Annotated[str | None, typer.Option(help="The backend to specialise for, such as ndarray.")] = None,
    name: Annotated[str | None, typer.Option(help="The package's name; by default, the attribute's.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to put the package in.")] = Path("build"),
    weights: Annotated[Path | None, typer.Option(help="A safetensors file to load into the Module.")] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Accept parameters that were never loaded or trained.")
    ] = False,
    target: Annotated[
        str, typer.Option(help="Any CPU of a platform, one instruction set such as x86_64-avx2, or native.")
    ] = PORTABLE,
) -> None:
    """Compile a model, check it, and write it as a Python package and a C library."""
    request = Request(model, inputs or [], sizes or [], backend, name, output, weights, random_weights, target)
    with reporting() as report:
        run_stages(request, report)


def main() -> None:
    app(prog_name="monotensor")
