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
from monai_nanguard.scan.cases import MAX_VOXELS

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


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="SCRIPT [ARGS]...", help="A Python script, or after -- any command, such as torchrun."),
    ] = None,
    output_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="Where incidents, curves and last_good.pt are written.")
    ] = Path("nanguard"),
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="OPTION=VALUE", help="An option of the guard, such as policy=skip. Repeatable."),
    ] = None,
) -> None:
    """Run a training script, unedited, so that a NaN does not cost the run.

    Every Python process of the command is guarded. The exit code is the command's own, or 3 if that was 0 and
    the job cannot be trusted.
    """
    from monai_nanguard.cli.run_command import run_command

    raise typer.Exit(run_command(command or (), output_dir, settings or ()))


@app.command()
def status(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="The output_dir, or a folder above several.")],
    json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
) -> None:
    """Say whether the latest job's result can be used, and which files to fix.

    Exits 0 if it can be trusted, 1 if not, and 2 if there is no such run.
    """
    from monai_nanguard.cli.status_command import run_status

    raise typer.Exit(run_status(folders, json))


@app.command()
def scan(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH...", help="Image files, folders, JSON datalists, CSV or TSV tables."),
    ] = None,
    bundle: Annotated[
        list[str] | None,
        typer.Option(metavar="CONFIG", help="Run this bundle's datasets through their preprocessing. Repeatable."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a config value, such as dataset_dir. Repeatable."),
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="ID", help="Scan only this dataset of the bundle, named by its id.")
    ] = None,
    draws: Annotated[int, typer.Option(metavar="N", help="Draws of the bundle's random transforms per case.")] = 4,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write all findings to this file.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page with slices of bad volumes.")] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Processes; by default one per core. 0 scans in this one.")
    ] = None,
    max_voxels: Annotated[
        int, typer.Option(metavar="N", help="Refuse a file whose header claims more voxels.")
    ] = MAX_VOXELS,
    data_root: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder that a list's relative paths start from.")
    ] = None,
) -> None:
    """Find bad files before training on them.

    Looks for NaN, Inf, blank, empty and unreadable images, bad affines, and labels that do not fit their image.
    Exits 0 if it found no errors, 1 if it did, 2 if it could not run, and 130 after Ctrl-C.
    """
    from monai_nanguard.cli.scan_command import run_scan

    options = {"draws": draws, "workers": workers, "max_voxels": max_voxels, "data_root": data_root}
    raise typer.Exit(run_scan(paths or (), bundle or (), settings or (), dataset, json, html, **options))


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
def checkpoint(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Files written by torch.save.")],
    repair: Annotated[
        Path | None,
        typer.Option(metavar="OUT", help="Write a copy with bad running statistics and optimizer state reset."),
    ] = None,
) -> None:
    """Name the non-finite tensors of checkpoints, and the newest sound one.

    No pickled code is run. Exits 0 if all are sound or the copy was written, 1 if not, and 2 if it could not run.
    """
    from monai_nanguard.cli.checkpoint_command import run_checkpoint

    raise typer.Exit(run_checkpoint(files, repair))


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
