"""The `gpupool` command."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpupool import demo as demonstration
from gpupool import installation
from gpupool.bench import commands

app = typer.Typer(
    help="Convolution across channels, and pooling, on hand-written CUDA kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_show_locals=False,
)
app.add_typer(commands.app, name="bench")


@app.command()
def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", file_okay=False, help="The folder for the pictures.")
    ] = Path("gpupool-demo"),
) -> None:
    """Show the two textbook cases, then filter and pool an image. With matplotlib, save pictures too."""
    with commands.plain_errors():
        demonstration.run(Console(markup=False, soft_wrap=True), output)


@app.command()
def info() -> None:
    """Show the GPU, the versions, the cache folder, and what to install if CUDA is not usable."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    with commands.plain_errors():
        for name, value in installation.describe().items():
            table.add_row(name, Text(value))
    Console().print(table)
