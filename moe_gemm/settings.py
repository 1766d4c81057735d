"""The tile policy and the environment variables, read when a layer is built."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from moe_gemm._checks import alternatives, check_choice, check_int, expand_home

N_TILES = (128, 256)
_PIN_VARIABLES = {
    "fc1": ("MOE_GEMM_FC1_N_TILE",),
    "fc2": ("MOE_GEMM_FC2_N_TILE", "TRTLLM_CUTEDSL_FC2_N_TILE_SIZE"),
}
SHIPPED_TABLES = Path(__file__).parent / "tables"
"""Every CSV file here is looked up after the cache."""
_MIN_TOKENS_VARIABLE = "MOE_GEMM_FC2_N256_MIN_TOKENS"


@dataclass(frozen=True)
class TilePolicy:
    """Limits the N tiles. A field that is not None wins over its environment variable.

    Attributes:
        fc1_n_tile: 128 or 256 pins FC1's tile; 0 tunes over both.
        fc2_n_tile: The same for FC2.
        fc2_n256_min_tokens: Below this many tokens FC2 does not use N256, unless pinned to it.
    """

    fc1_n_tile: int | None = None
    fc2_n_tile: int | None = None
    fc2_n256_min_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                check_int(f"TilePolicy's {name}", value, 0)
            if name.endswith("n_tile"):
                check_choice(f"TilePolicy's {name}", value, (None, 0, *N_TILES))


@dataclass(frozen=True)
class Pin:
    """An N tile, or 0 for none, and the variable or field that set it."""

    n_tile: int = 0
    origin: str = ""

    def __str__(self) -> str:
        return f"{self.origin}={self.n_tile}"


@dataclass(frozen=True)
class TileRule:
    """What the policy leaves of one GEMM's N tiles at one token count."""

    pin: Pin = Pin()
    allows_n256: bool = True

    def rejection(self, n_tile: int | None) -> str | None:
        """Returns why a tile is ruled out, or None."""
        if self.pin.n_tile:
            return None if n_tile == self.pin.n_tile else f"pinned by {self.pin}"
        if n_tile == 256 and not self.allows_n256:
            return f"fewer tokens than fc2_n256_min_tokens ({_MIN_TOKENS_VARIABLE})"
        return None


@dataclass(frozen=True)
class Settings:
    """The policy and the environment, resolved."""

    fc1_pin: Pin
    fc2_pin: Pin
    fc2_n256_min_tokens: int
    """It is zero under a pin, which overrides it."""
    cache_dir: Path
    cache_table: Path
    tables: tuple[Path, ...]
    strict: bool
    shipped_tables: tuple[Path, ...] = ()
    record_dir: Path | None = None
    policy: TilePolicy = TilePolicy()
    """This is the policy as it was given in code."""

    def __reduce__(self) -> tuple[object, ...]:
        # A pickle keeps only what was given in code: its reader has variables of its own.
        return read_settings, (self.policy,)

    def __deepcopy__(self, memo: object) -> "Settings":
        return self

    @property
    def pins(self) -> list[Pin]:
        """The pins that are set."""
        return [pin for pin in (self.fc1_pin, self.fc2_pin) if pin.n_tile]

    def without_rows(self) -> "Settings":
        """Returns settings under which every lookup misses, and tuning has nowhere to save."""
        return replace(self, tables=(), shipped_tables=(), cache_table=Path(os.devnull))

    def rules(self, tokens: int) -> dict[str, TileRule]:
        """Returns the rules of `fc1` and `fc2`, which depend on the real token count."""
        return {
            "fc1": TileRule(self.fc1_pin),
            "fc2": TileRule(self.fc2_pin, tokens >= self.fc2_n256_min_tokens),
        }


@dataclass(frozen=True)
class PluginSettings:
    """The variables that only the serving engines' plug-ins read.

    Attributes:
        precision: For the layers whose format has it, or `auto`.
        quantize: The format to which unquantised experts are rounded as they load, or None.
        allows_triton: Whether to take a layer that only our Triton kernels serve.
        tunes: Whether to tune at start-up what has no fresh row.
        is_required: Whether a layer that must stay on the engine's kernel is an error.
    """

    precision: str
    quantize: str | None
    allows_triton: bool
    tunes: bool
    is_required: bool


def _read_word(environ: Mapping[str, str], name: str, allowed: Iterable[object]) -> str | None:
    text, words = environ.get(name, "").strip(), list(map(str, allowed))
    if text and text not in words:
        raise ValueError(
            f"{name} must be {alternatives(['unset', 'empty', *words])}, got {environ[name]!r}"
        )
    return text or None


def _read_choice(environ: Mapping[str, str], name: str, allowed: tuple[int, ...]) -> int | None:
    text = _read_word(environ, name, allowed)
    return int(text) if text else None


def _read_pin(environ: Mapping[str, str], op: str, chosen: int | None) -> Pin:
    values = {name: _read_choice(environ, name, (0, *N_TILES)) for name in _PIN_VARIABLES[op]}
    pins = [Pin(value, name) for name, value in values.items() if value is not None]
    if len({pin.n_tile for pin in pins}) > 1:
        raise ValueError(
            f"{pins[0]} and {pins[1]} are one setting and disagree; "
            f"set one of them, or both alike, to {alternatives((0, *N_TILES))}"
        )
    if chosen is not None:
        return Pin(int(chosen), f"TilePolicy.{op}_n_tile")
    return pins[0] if pins else Pin()


def _read_min_tokens(environ: Mapping[str, str], chosen: int | None) -> int:
    text = environ.get(_MIN_TOKENS_VARIABLE, "").strip() or "0"
    if not (text.isascii() and text.isdigit()):
        raise ValueError(
            f"{_MIN_TOKENS_VARIABLE} must be unset, empty or a whole number from 0 up, got {text!r}"
        )
    return int(text if chosen is None else chosen)


def _read_tables(environ: Mapping[str, str]) -> tuple[Path, ...]:
    names = (name.strip() for name in environ.get("MOE_GEMM_TABLES", "").split(os.pathsep))
    tables = tuple(expand_home(name) for name in names if name)
    for table in tables:
        if not table.is_file():
            raise ValueError(
                f"MOE_GEMM_TABLES must be table files separated by {os.pathsep!r}, "
                f"but {str(table)!r} is not a file"
            )
    return tables


def read_record_dir(environ: Mapping[str, str] = os.environ) -> Path | None:
    """The folder is not checked: one that cannot be written must not stop a server."""
    name = environ.get("MOE_GEMM_RECORD_DIR", "").strip()
    return expand_home(name).absolute() if name else None


def _read_cache_dir(environ: Mapping[str, str]) -> Path:
    if not (name := environ.get("MOE_GEMM_CACHE_DIR", "").strip()):
        try:
            name = platformdirs.user_cache_dir("moe-gemm")
        except RuntimeError:  # the user has no home
            name = "~/.cache/moe-gemm"
    folder = expand_home(name)
    if re.match("~[^/]", name) and str(folder).startswith("~"):
        raise ValueError(f"MOE_GEMM_CACHE_DIR is {name!r}, and there is no such user")
    return folder.absolute()


def read_settings(
    policy: TilePolicy | None = None, environ: Mapping[str, str] = os.environ
) -> Settings:
    """Reads and validates every variable, also one that the policy overrides."""
    if policy is None:
        policy = TilePolicy()
    if not isinstance(policy, TilePolicy):
        raise TypeError(f"policy must be a TilePolicy or None, got {policy!r}")
    fc2_pin = _read_pin(environ, "fc2", policy.fc2_n_tile)
    min_tokens = _read_min_tokens(environ, policy.fc2_n256_min_tokens)
    cache_dir = _read_cache_dir(environ)
    return Settings(
        fc1_pin=_read_pin(environ, "fc1", policy.fc1_n_tile),
        fc2_pin=fc2_pin,
        fc2_n256_min_tokens=0 if fc2_pin.n_tile else min_tokens,
        cache_dir=cache_dir,
        cache_table=cache_dir / "tuned.csv",
        tables=_read_tables(environ),
        strict=bool(_read_choice(environ, "MOE_GEMM_STRICT", (0, 1))),
        shipped_tables=tuple(sorted(SHIPPED_TABLES.glob("*.csv"))),
        record_dir=read_record_dir(environ),
        policy=policy,
    )


def read_plugin_settings(
    precisions: Iterable[str], formats: Iterable[str], environ: Mapping[str, str] = os.environ
) -> PluginSettings:
    """Reads and validates the plug-ins' variables, given the names of precisions and formats."""
    demands = [_read_choice(environ, f"MOE_GEMM_{name}", (0, 1)) for name in ("REQUIRE", "STRICT")]
    return PluginSettings(
        precision=_read_word(environ, "MOE_GEMM_PRECISION", ("auto", *precisions)) or "auto",
        quantize=_read_word(environ, "MOE_GEMM_QUANTIZE", formats),
        allows_triton=_read_word(environ, "MOE_GEMM_BACKEND", ("cutedsl", "triton")) == "triton",
        tunes=bool(_read_choice(environ, "MOE_GEMM_TUNE", (0, 1))),
        is_required=any(demands),
    )


def _read_everything(
    precisions: Iterable[str], formats: Iterable[str], environ: Mapping[str, str]
) -> None:
    """Every variable is read from here, which is how `doctor` knows them all."""
    read_settings(None, environ)
    read_plugin_settings(precisions, formats, environ)
    _read_choice(environ, "MOE_GEMM_VLLM", (0, 1))


def variable_faults(precisions: Collection[str], formats: Collection[str]) -> list[str]:
    """Says what is wrong with each variable that has a bad value, and with all of them together."""
    faults = []
    alone = [{name: value} for name, value in sorted(os.environ.items()) if name in _variables()]
    for environ in (*alone, os.environ):
        try:
            _read_everything(precisions, formats, environ)
        except ValueError as error:
            faults.append(str(error))
    return list(dict.fromkeys(faults))


class _Asked(dict[str, str]):
    """An empty environment that notes each name which it is asked for."""

    def get(self, name: str, default: Any = None, /) -> Any:
        return self.setdefault(name, "")


@cache
def _variables() -> set[str]:
    _read_everything((), (), asked := _Asked())
    return set(asked)


def unknown_variables() -> list[str]:
    """Returns those that are set under our prefix but never read, as a misspelt one would be."""
    return sorted(n for n in os.environ if n.startswith("MOE_GEMM_") and n not in _variables())
