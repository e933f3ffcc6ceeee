"""The commands and their options. Each imports its work when it runs, so that `--help` answers at once."""

import io
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from monai_nanguard import __version__
from monai_nanguard.errors import NanGuardError
from monai_nanguard.logs import printable

COULD_NOT_RUN = 2

# Typer's own tracebacks can print local variables, which here are patient data.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"monai-nanguard {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Find NaNs in medical images before training, and explain the ones that a guard caught."""


@app.command()
def report(
    output_dir: Annotated[Path, typer.Argument(metavar="OUTPUT_DIR", help="The output_dir that the guard was given.")],
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the page here instead of OUTPUT_DIR/report.html.")
    ] = None,
) -> None:
    """Summarize a guarded run and write its HTML report."""
    from monai_nanguard.report.training import write_report

    write_report(output_dir, html, show=True)


@app.command()
def demo(
    output_dir: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("nanguard_demo"),
) -> None:
    """Watch a small training survive NaNs, offline."""
    from monai_nanguard.demo.run import run_demo

    run_demo(output_dir)


def main() -> None:
    """Run the command line, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file name may not fit the terminal's encoding.
    try:
        app(prog_name="nanguard")
    except NanGuardError as error:
        message = " ".join(line.strip() for line in str(error).splitlines())
        print(f"nanguard: {printable(message)}", file=sys.stderr)
        sys.exit(COULD_NOT_RUN)
    except Exception:
        # Python's own status for a crash is 1, which a script would take for a finished scan with findings.
        traceback.print_exc()
        sys.exit(COULD_NOT_RUN)
