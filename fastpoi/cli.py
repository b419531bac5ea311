"""The command line. Results go to standard output; progress and notices go to standard error.

Each command imports what it needs, so that `--help` starts without torch or pandas.
"""

import gc
import json
import sys
import tempfile
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import fastpoi
from fastpoi.errors import InputError

app = typer.Typer(
    help="Next point-of-interest recommendation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

File = Annotated[Path, Argument(metavar="FILE", help="Check-ins: CSV, TSV, Parquet, JSON lines or .xlsx.")]
RunPath = Annotated[Path, Argument(metavar="RUN", help="A folder that `train` wrote.")]
Pois = Annotated[Path | None, Option(metavar="FILE", help="The POIs' coordinates, if the check-ins lack them.")]
Categories = Annotated[Path | None, Option(metavar="FILE", help="A category tree or a two-column table.")]
Timezone = Annotated[str | None, Option(metavar="ZONE", help="Local time, such as America/New_York.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any setting; may be repeated.")]
Device = Annotated[str | None, Option(metavar="D", help="cpu or cuda. By default a GPU where there is one.")]
Backend = Annotated[
    str | None, Option(metavar="B", help="triton, cpp or reference. By default the fastest that works.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
At = Annotated[str | None, Option(metavar="TIME", help="When the next check-in happens.")]
Part = Annotated[str, Option(metavar="NAME", help="test or validation.")]
Cutoffs = Annotated[str, Option(metavar="K,K", help="The lengths of list to score.")]
FirstVisits = Annotated[bool, Option("--new-only", help="First visits, among the POIs that a user has not visited.")]
Timed = Annotated[bool, Option("--target-time", help="Tell the model when each target check-in is.")]
HeldOut = Annotated[Path | None, Option(metavar="FILE", help="Held-out check-ins of a given split.")]
User = Annotated[str | None, Option(metavar="ID", help="A user of the training file.")]


# Those of fastpoi.train that are not settings.
_ARGUMENTS = "checkins out validation test pois categories init device backend resume verbose callback"


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    geojson = "geojson"


class TableFormat(StrEnum):
    table = "table"
    csv = "csv"
    markdown = "markdown"
    latex = "latex"


def _cutoffs(text: str) -> list[int]:
    try:
        return [int(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise InputError(f"cutoffs is {text!r}; write whole numbers, as in 1,5,10") from None


def _settings(pairs: list[str] | None, **flags: Any) -> dict[str, Any]:
    from fastpoi.settings import setting_name

    given = {name: value for name, value in flags.items() if value is not None and value is not False}
    for pair in pairs or ():
        spelled, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"--set {pair} has no value; write --set NAME=VALUE")
        if (name := setting_name(spelled)) in _ARGUMENTS.split():
            raise InputError(f"there is no setting {name!r}; see --help for the options")
        if str(given.setdefault(name, text)).lower() != text.lower():
            raise InputError(f"{name} is given twice, as {given[name]!r} and {text!r}; give it once")
    return given


def _notice(line: object) -> None:
    from fastpoi.data.text import terminal_text

    print(terminal_text(str(line)), file=sys.stderr)


@app.command()
def demo(device: Device = None, backend: Backend = None) -> None:
    """Train, evaluate and recommend on a small synthetic city."""
    from fastpoi.data.synthetic import synthetic_city

    _notice("A synthetic city: every check-in, and so every figure below, is made up.")
    with tempfile.TemporaryDirectory() as scratch:
        city, run = synthetic_city(pois=2000, users=500, checkins=60_000).to_pandas(), Path(scratch, "synthetic")
        fastpoi.train(city, run, device=device, backend=backend, max_epochs=12)
        print("\nAccuracy on the synthetic city")
        evaluate(run, device=device, backend=backend)
        print("\nRecommendations in the synthetic city")
        recommend(run, user=city["user_id"].iloc[0], k=5, device=device, backend=backend)


@app.command()
def inspect(
    file: File,
    pois: Pois = None,
    categories: Categories = None,
    timezone: Timezone = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Show how a file is understood, and which rows cannot be used."""
    from fastpoi.data.options import ReadOptions
    from fastpoi.data.read import read_checkins
    from fastpoi.data.text import terminal_text

    given = _settings(settings, timezone=timezone)
    # Config loads torch.
    options = (ReadOptions if given.keys() <= set(ReadOptions.names()) else fastpoi.Config)(**given)
    _, report = read_checkins(file, options, pois=pois, categories=categories)
    print(json.dumps(report.summary(), indent=2) if as_json else "\n".join(map(terminal_text, report.lines())))


@app.command()
def train(
    file: File,
    out: Annotated[Path, Option(metavar="RUN", help="A new folder for the run.")],
    model: Annotated[
        str | None,
        Option(
            metavar="NAME", help="msan-plus (the default), msan, bilstm, sasrec, tisasrec, stan, geosan or flashback."
        ),
    ] = None,
    protocol: Annotated[
        str | None, Option(metavar="NAME", help="last (the default), trajectory, time or given.")
    ] = None,
    validation: HeldOut = None,
    test: HeldOut = None,
    pois: Pois = None,
    categories: Categories = None,
    timezone: Timezone = None,
    target_time: Timed = False,
    epochs: Annotated[int | None, Option(min=1, metavar="N", help="Exactly N; else stop on validation.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="0 by default.")] = None,
    device: Device = None,
    backend: Backend = None,
    settings: Settings = None,
    init: Annotated[Path | None, Option(metavar="RUN", help="Start from that run's settings and weights.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the run's last checkpoint.")] = False,
    refit: Annotated[bool, Option("--refit", help="Train again on all rows, for serving.")] = False,
) -> None:
    """Train a model."""
    flags = {"model": model, "protocol": protocol, "timezone": timezone, "epochs": epochs, "seed": seed}
    given = _settings(settings, target_time=target_time, refit=refit, **flags)
    try:
        fastpoi.train(
            file,
            out,
            validation=validation,
            test=test,
            pois=pois,
            categories=categories,
            init=init,
            device=device,
            backend=backend,
            resume=resume,
            **given,
        )
    except KeyboardInterrupt:
        _notice("stopped; the same command with --resume goes on from the last checkpoint")
        raise


@app.command()
def evaluate(
    run: RunPath,
    split: Part = "test",
    cutoffs: Cutoffs = "1,5,10,20",
    new_only: FirstVisits = False,
    target_time: Timed = False,
    ranks: Annotated[
        Path | None, Option(metavar="FILE", help="A new .csv or .parquet file of each target's ranks.")
    ] = None,
    as_json: Json = False,
    device: Device = None,
    backend: Backend = None,
) -> None:
    """Rank the held-out check-ins among all POIs, beside the baselines."""
    if ranks is not None and (ranks := ranks.expanduser()).exists():
        raise InputError(f"{ranks} already exists; delete it, or choose another name")
    from fastpoi.output import evaluation_text, write_ranks

    loaded = fastpoi.load(run, device, backend=backend)
    table, result = loaded.judge(
        split, cutoffs=_cutoffs(cutoffs), new_only=new_only, target_time=target_time, verbose=True
    )
    if ranks is not None:
        write_ranks(table, ranks)
    sys.stdout.write(json.dumps(result, indent=2) + "\n" if as_json else evaluation_text(result))


@app.command()
def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Folders that `train` wrote.")],
    split: Part = "test",
    metric: Annotated[str, Option(metavar="NAME", help="What the differences are of.")] = "mrr",
    cutoffs: Cutoffs = "1,5,10,20",
    new_only: FirstVisits = False,
    form: Annotated[TableFormat, Option("--format", case_sensitive=False)] = TableFormat.table,
    device: Device = None,
    backend: Backend = None,
) -> None:
    """One table of several runs and the baselines. Runs that differ only in seed are one row."""
    from fastpoi.output import comparison_text

    options: dict[str, Any] = {"cutoffs": _cutoffs(cutoffs), "new_only": new_only, "device": device, "backend": backend}
    sys.stdout.write(comparison_text(fastpoi.compare(runs, split=split, metric=metric, **options), form))


@app.command()
def recommend(
    run: RunPath,
    user: User = None,
    everyone: Annotated[bool, Option("--all", help="Every user of the training file.")] = False,
    history: Annotated[Path | None, Option(metavar="FILE", help="Fresh check-ins of known or new users.")] = None,
    k: Annotated[int, Option("-k", metavar="N", help="POIs for each user.")] = 10,
    at: At = None,
    near: Annotated[
        str | None, Option(metavar="LAT,LON", help="Where the user is now. Alone, it asks for a new user.")
    ] = None,
    within_km: Annotated[float | None, Option(metavar="KM", help="Of there, or else of the last check-in.")] = None,
    categories: Annotated[list[str] | None, Option(metavar="NAME,NAME", help="Only these; may be repeated.")] = None,
    candidates: Annotated[list[str] | None, Option(metavar="ID,ID", help="Only these POIs; may be repeated.")] = None,
    exclude: Annotated[list[str] | None, Option(metavar="ID,ID", help="Not these POIs; may be repeated.")] = None,
    new_only: Annotated[bool, Option("--new-only", help="Leave out the POIs that a user has visited.")] = False,
    min_visitors: Annotated[int, Option(metavar="N", help="Visitors that a POI new to the user needs.")] = 2,
    form: Annotated[Format, Option("--format", case_sensitive=False)] = Format.table,
    device: Device = None,
    backend: Backend = None,
) -> None:
    """Recommend the next POIs."""
    if (user is not None) + everyone + (history is not None) not in (1, near is None):
        raise InputError("give exactly one of --user ID, --all and --history FILE, or --near alone for a new user")
    from fastpoi.output import write_recommendations

    loaded = fastpoi.load(run, device, backend=backend)
    frames = loaded.recommend_batches(
        loaded.model.corpus.user_ids.to_pylist() if everyone else user,
        history=history,
        k=k,
        at=at,
        near=near,
        within_km=within_km,
        categories=categories,
        candidates=candidates,
        exclude=exclude,
        new_only=new_only,
        min_visitors=min_visitors,
    )
    write_recommendations(frames, form, sys.stdout)


@app.command()
def plot(
    run: RunPath,
    user: User = None,
    at: At = None,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="By default RUN/plots.")] = None,
    device: Device = None,
    backend: Backend = None,
) -> None:
    """Draw the training and the learned curves as PNG files; with --user, one user's recommendations."""
    from fastpoi.plots import plot_run

    for path in plot_run(fastpoi.load(run, device, backend=backend), user, at=at, out=out):
        print(path)


@app.command()
def synth(
    pois: Annotated[int, Option(metavar="N")],
    users: Annotated[int, Option(metavar="N")],
    checkins: Annotated[int, Option(metavar="N")],
    out: Annotated[Path, Option(metavar="FILE", help="A new .parquet or .csv file.")],
    seed: Annotated[int, Option(metavar="N")] = 0,
) -> None:
    """Write a seeded synthetic city."""
    from fastpoi.data.synthetic import write_city

    write_city(out, pois, users, checkins, seed)
    _notice(f"wrote {checkins:,} synthetic check-ins to {out}")


def main() -> None:
    warnings.formatwarning = lambda message, *where, **more: f"fastpoi: {message}\n"
    # A full collection walks the objects of torch and pandas, for 0.1 s each time and several times that at exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    try:
        app(prog_name="fastpoi")
    except (InputError, OSError, MemoryError, UnicodeEncodeError) as error:
        _notice(f"fastpoi: {'out of memory; use a smaller input' if type(error) is MemoryError else error}")
        sys.exit(1)
    finally:
        gc.freeze()
