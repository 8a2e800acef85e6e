"""Running checks, and telling what they found: in lines as they go, and as JSON."""

import json
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from mirrored.commands.doctor import installation

Check = tuple[str, Callable[[], str]]  # a title, and a function that returns what it found or raises what is wrong
_STANDARD_OUTPUT = "-"


@dataclass
class Result:
    title: str
    status: str = "running"  # and then "passed" or "failed"
    found: str = ""
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        first = f"FAILED. {self.found}" if self.status == "failed" else self.found
        return "\n  Warning: ".join([first, *self.warnings])


class Report:
    """The checks' results. The JSON file is rewritten before each check, so it names one that hangs or crashes."""

    def __init__(self, json_path: str | None, is_quiet: bool = False) -> None:
        self._json_path, self._is_quiet = json_path, is_quiet
        self.results: list[Result] = []

    def run(self, checks: Iterable[Check]) -> None:
        try:
            for title, find in checks:
                self._run(title, find)
        except TimeoutError:
            self._say("No more checks can run, since that copy still holds up its cards.\n")
        except (RuntimeError, ValueError) as error:  # as when MIRRORED_DEVICES names a card that is not there
            self._add(Result("Choosing the devices", "failed", str(error)))

    def _run(self, title: str, find: Callable[[], str]) -> None:
        self.results.append(result := Result(title))
        self._save()
        self._say(f"{title}: ")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                result.found, result.status = find(), "passed"
            except Exception as error:
                result.found, result.status = str(error) or repr(error), "failed"
                if isinstance(error, TimeoutError):
                    raise
            finally:
                result.warnings = list(dict.fromkeys(str(warning.message) for warning in caught))
                self._say(f"{result}\n")

    def add_from(self, worker: str, results: Iterable[Result]) -> None:
        """Add another worker's results. Only its failures and warnings are printed."""
        for result in results:
            self._add(replace(result, title=f"{worker}: {result.title}"))

    def _add(self, result: Result) -> None:
        self.results.append(result)
        if result.status == "failed" or result.warnings:
            self._say(f"{result.title}: {result}\n")

    def finish(self) -> int:
        """Print the verdict, write the report, and return the exit status."""
        failures = sum(result.status == "failed" for result in self.results)
        self._say(f"{failures} check{'s' * (failures > 1)} failed.\n" if failures else "All is well.\n")
        self._save()
        if self._json_path == _STANDARD_OUTPUT:
            print(self._as_json())
        return int(failures > 0)

    def _say(self, text: str) -> None:
        if not self._is_quiet:
            print(text, end="", flush=True, file=sys.stderr if self._json_path == _STANDARD_OUTPUT else sys.stdout)

    def _save(self) -> None:
        if self._json_path not in (None, _STANDARD_OUTPUT):
            Path(str(self._json_path)).write_text(self._as_json() + "\n")

    def _as_json(self) -> str:
        return json.dumps({**installation.facts(), "checks": list(map(asdict, self.results))}, indent=2)
