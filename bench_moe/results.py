"""A run's results, as they are gathered, saved as JSON and read again."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from autotune.support.files import write_whole
from autotune.tables.csv_text import read_file
from bench_moe.failures import Failure, exit_status
from bench_moe.measure import Measurement
from bench_moe.peers import PEERS
from bench_moe.roofline import Roofline

FORMAT = 1
RESULTS_FILE = "results.json"
Result = dict[str, Any]


class Cell(NamedTuple):
    """One arm at one token count: the ranks that have been measured, unless one has failed."""

    tokens: int
    arm: str
    ranks: Sequence[Measurement] = ()
    failure: Failure | None = None


def _with_rates(measurement: Measurement, roofline: Roofline | None) -> Result:
    us, flops, weight_bytes = measurement.layer_us, measurement.flops, measurement.weight_bytes
    roofline_us = roofline.us(flops, weight_bytes) if roofline else None
    return {
        **asdict(measurement),
        "tbps": weight_bytes / us / 1e6,
        "tflops": flops / us / 1e6,
        "roofline_us": roofline_us,
        "roofline_share": roofline_us / us if roofline_us else None,
    }


def _place(entry: Result) -> tuple[int, str]:
    return entry["num_tokens"], entry["arm"]


def write_output(path: Path, data: bytes) -> None:
    """Replaces a file only once all the data is on the disk. A pipe or a device is just written."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)
    else:
        write_whole(path, data)


@dataclass
class Run:
    """The JSON document. A file may lack the fields that have a default.

    Attributes:
        environment: The device, the versions and the roofline.
        workload: What was run, and how it was measured.
        results: For each cell that has a time, the slowest rank's figures and every rank's.
        failures: For each cell that has none, the cause.
        arms: Ours and the peers' that the run set out to time.
        ranks: How many ranks a finished cell has.
        left_out: Why each peer that was asked for could not take part.
        steps: For a report, the exit status and the output of its check and of its tuning.
    """

    environment: dict[str, Any]
    workload: dict[str, Any]
    results: list[Result]
    failures: list[Result] = field(default_factory=list)
    arms: list[str] = field(default_factory=list)
    ranks: int = 1
    left_out: dict[str, str] = field(default_factory=dict)
    steps: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def title(self) -> str:
        """Names the workload and the card."""
        load, card = self.workload, self.environment["device"]["name"]
        formats = " ".join(dict.fromkeys(filter(None, (load.get("weights"), load["precision"]))))
        return (
            f"{load['name']}, {load['parallel_mode']}{load['world_size']}, {formats}, "
            f"{load['dtype']}, {load['routing']} routing, on {card}"
        )

    @property
    def roofline(self) -> Roofline | None:
        """The card's limits, if they were measured."""
        rates = self.environment["roofline"]
        return Roofline(**rates) if rates else None

    def put(self, cells: Iterable[Cell]) -> None:
        """Adds cells, each in place of what was known of it."""
        for tokens, arm, ranks, failure in cells:
            for entries in (self.results, self.failures):
                entries[:] = [entry for entry in entries if _place(entry) != (tokens, arm)]
            place = {"num_tokens": tokens, "arm": arm}
            if failure:
                self.failures.append(place | asdict(failure))
            else:
                rows = [_with_rates(measurement, self.roofline) for measurement in ranks]
                slowest = max(rows, key=lambda row: row["layer_us"])
                self.results.append({**place, **slowest, "ranks": rows})
        self.results.sort(key=lambda row: self.workload["token_counts"].index(row["num_tokens"]))

    def unfinished(self) -> list[int]:
        """Returns the token counts at which some arm has neither failed nor run on every rank."""
        whole = (result for result in self.results if len(result["ranks"]) >= self.ranks)
        done = {*map(_place, whole), *map(_place, self.failures)}
        counts = self.workload["token_counts"]
        return [tokens for tokens in counts if any((tokens, a) not in done for a in self.arms)]

    def failure_lines(self, *, of_peers: bool) -> list[str]:
        """Describes our failures or the peers', with one line for each arm and cause."""
        counts: dict[tuple[str, Failure], list[str]] = {}
        for entry in self.failures:
            if (entry["arm"] in PEERS) == of_peers:
                failure = Failure(entry["cause"], entry["is_wrong"])
                counts.setdefault((entry["arm"], failure), []).append(str(entry["num_tokens"]))
        return [
            failure.describe(f"{arm} at {', '.join(tokens)} tokens")
            for (arm, failure), tokens in counts.items()
        ]

    def exit_status(self) -> int:
        """A peer's failure is not the benchmark's."""
        own = (entry for entry in self.failures if entry["arm"] not in PEERS)
        return exit_status(Failure(entry["cause"], entry["is_wrong"]) for entry in own)

    def save(self, path: Path) -> None:
        """Writes all of the run, or leaves the file as it was."""
        write_output(path, (json.dumps({"format": FORMAT, **vars(self)}, indent=2) + "\n").encode())


def _check_results(run: Run) -> None:
    for result in run.results:
        tokens, arm = _place(result)
        if not (isinstance(tokens, int) and isinstance(arm, str) and tokens > 0):
            raise ValueError(f"a result has the token count {tokens!r} and the arm {arm!r}")
        if not 0 < result["layer_us"] < math.inf:
            raise ValueError(f"{arm} at {tokens} tokens has the time {result['layer_us']!r}")


def read_run(path: Path) -> Run:
    """Reads the file that `-o` wrote, or a report's folder. Raises `ValueError` for any other."""
    path = path / RESULTS_FILE if path.is_dir() else path
    try:
        document = json.loads(read_file(path))
        if document["format"] != FORMAT:
            raise ValueError(f"its format is {document['format']!r}, and only {FORMAT} is known")
        run = Run(**{f.name: document[f.name] for f in fields(Run) if f.name in document})
        _check_results(run)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise not_results(path, error) from error
    return run


def not_results(path: Path, error: Exception) -> ValueError:
    """Returns the error for a file in which a field is missing or of the wrong kind."""
    cause = f"it has no field {error}" if isinstance(error, KeyError) else error
    return ValueError(f"{path} does not hold bench_moe's results: {cause}")
