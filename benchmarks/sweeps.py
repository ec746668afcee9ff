"""Times every backend over many models and batches, to find cliffs and wrong automatic choices."""

import argparse
import dataclasses
import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import floors, measure, offline, progress, report, workers
from benchmarks.builders.attention import INKLING
from benchmarks.builders.mla import DEEPSEEK
from benchmarks.builders.recurrent import DELTA_MODELS, MAMBA_MODELS
from benchmarks.calls import Call, retyped
from benchmarks.workloads import Builder, shrink

_BACKENDS = ("mosaic", "pallas", "xla")
_MARGIN = 1.05
_PREFILL, _DECODE = [2048] * 4, [1] * 64
_PREFILLS = {
    "1x37": [37],
    "1x512": [512],
    "1x4k": [4096],
    "3x1001": [1001] * 3,
    "16x300": [300] * 16,
    "512x16": [16] * 512,
    "2k among 100 decodes": [1] * 50 + [2048] + [1] * 50,
}
_DECODES = {f"b{size}": [1] * size for size in (1, 8, 512)}


@functools.cache
def cases(less: int = 1) -> dict[str, Call]:
    """Names are `family/variation, batch`."""
    make, eighth = Builder(less), Builder(less, shards=8)
    both = {"4x2k": _PREFILL, "b64": _DECODE}
    families: dict[str, Any] = {
        "ssd": lambda make, lengths, **more: make.ssd(lengths, **more),
        "kda": lambda make, lengths, **more: make.delta(lengths, **more),
        "gdn": lambda make, lengths, **more: make.delta(lengths, "scalar", **more),
        "attention": lambda make, lengths, **more: make.paged(lengths, 4096, **more),
        "inkling": lambda make, lengths, **more: make.relative(lengths, 4096, logits=False, **more),
        "mla": lambda make, lengths, **more: (
            make.mla_decode(len(lengths), **more)
            if max(lengths) == 1
            else make.mla_prefill(lengths, 1024, **more)
        ),
    }
    pages = {f"pages of {size}": {"page_size": size} for size in (16, 32, 64, 128)}
    variations: dict[str, dict[str, Any]] = {
        "ssd": {name: {"model": model} for name, model in MAMBA_MODELS.items()},
        "kda": {n: {"gate": g, "heads": h} for n, (g, h) in DELTA_MODELS.items() if g != "scalar"},
        "gdn": {n: {"heads": h} for n, (g, h) in DELTA_MODELS.items() if g == "scalar"},
        "attention": pages,
        "inkling": {kind: {"kind": kind} for kind in INKLING},
        "mla": pages,
    }
    found = {}
    for family, build in families.items():
        for batch, lengths in both.items():
            for name, options in variations[family].items():
                found[f"{family}/{name}, {batch}"] = build(make, lengths, **options)
            found[f"{family}/eighth, {batch}"] = build(eighth, lengths)
            found[f"{family}/fp16, {batch}"] = retyped(build(make, lengths), jnp.float16)
        if family != "inkling":
            for batch, lengths in (_PREFILLS | _DECODES).items():
                found[f"{family}/{batch}"] = build(make, lengths)
    found |= _reflecting(make)
    for size in (24, 40, 80, 128):
        found[f"mla/b{size}"] = make.mla_decode(size)
    for new in (32, 33, 64, 80):  # On both sides of the crossover between the forms.
        found[f"mla/64x{new}"] = make.mla_prefill([new] * 64, 1024)
    found["mla/eighth, b512"] = eighth.mla_decode(512)
    for size in (8, 64):
        found[f"mla/no window, b{size}"] = make.mla_decode(size, 1, 4096, DEEPSEEK)
    for size in (1, 8, 16, 32, 72, 512):
        found[f"sparse/b{size}"] = make.sparse(size, requests=min(size, 64))
    for size in (64, 256):
        found[f"sparse/eighth, b{size}"] = eighth.sparse(size, requests=64)
    found["sparse/fp16, b64"] = retyped(make.sparse(64), jnp.float16)
    in_float32 = {
        f"{family}, {batch}": build(make, lengths)
        for family, build in families.items()
        for batch, lengths in (both | {"1x512": [512]}).items()
    } | {
        "ssd with a state of 256, 4x2k": make.ssd(_PREFILL, MAMBA_MODELS["Nemotron-H-56B"]),
        "kda with softplus, 4x2k": make.delta(_PREFILL, "softplus"),
        "mla with no window, b8": make.mla_decode(8, 1, 32768, DEEPSEEK),
        "sparse, b64": make.sparse(64),
        "ssd with backward, 4x2k": make.backward(make.ssd(_PREFILL)),
        "kda with backward, 4x2k": make.backward(make.delta(_PREFILL)),
        "gdn with backward, 4x2k": make.backward(make.delta(_PREFILL, "scalar")),
        "attention with backward, 4x2k": make.backward(make.packed(_PREFILL, 32, 8, 128, None)),
        "heads of 256 with backward, 4x2k": make.backward(make.packed(_PREFILL, 16, 2, 256, None)),
    }
    found |= {f"float32/{name}": retyped(call, jnp.float32) for name, call in in_float32.items()}
    return dict(sorted(found.items(), key=lambda item: item[0].split("/")[0]))


def _reflecting(make: Builder) -> dict[str, Call]:
    """The delta rule where it multiplies in float32, and where the device finds no need."""
    gdn, kda = make.delta(_PREFILL, "scalar"), make.delta(_PREFILL)

    def with_options(call: Call, **options: Any) -> Call:
        return dataclasses.replace(call, options=call.options | options)

    reflects = functools.partial(with_options, negative_eigenvalues=True)
    beta = {"beta": dataclasses.replace(gdn.arrays["beta"], mean=0.5, spread=0.05)}
    activated = dataclasses.replace(gdn, arrays=gdn.arrays | beta)
    return {
        "gdn/negative eigenvalues, 4x2k": reflects(gdn),
        "gdn/negative eigenvalues with backward, 4x2k": make.backward(reflects(gdn)),
        "gdn/activated beta, 4x2k": with_options(activated, activate_beta=False),
        "kda/negative eigenvalues, 4x2k": reflects(kda),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweeps", description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="run only these cases, and keep the others")
    parser.add_argument("--output", type=Path, default=report.SWEEP_RESULTS, help="the JSON file")
    parser.add_argument(
        "--choices",
        action="store_true",
        help="time nothing, and record what `auto` would now choose on an H100",
    )
    parser.add_argument("--resume", action="store_true", help="skip the cases that the file holds")
    parser.add_argument(
        "--keep-xla",
        action="store_true",
        help="keep the file's times of `xla`, and compare `mosaic` with `pallas` instead",
    )
    arguments = parser.parse_args(argv)
    workers.share_the_gpu()
    path, wanted = arguments.output, tuple(arguments.prefixes) or ""
    if not (names := [name for name in cases(shrink()) if name.startswith(wanted)]):
        parser.error(f"no case starts with {' or '.join(arguments.prefixes)}")
    rows = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}

    def save() -> None:
        progress.save_rows(path, {name: rows[name] for name in cases() if name in rows})

    if arguments.choices:
        if not rows:
            parser.error(f"no sweep is recorded in {path}")
        with offline.tracing_for(offline.H100):
            for name in rows.keys() & names:
                rows[name]["auto"] = cases()[name].backend()
        save()
    elif path == report.SWEEP_RESULTS and "H100" not in jax.devices()[0].device_kind:
        parser.error("the recorded sweeps are an H100's; give --output")
    else:
        left = [name for name in names if not (arguments.resume and name in rows)]
        if arguments.keep_xla and (new := [name for name in left if name not in rows]):
            parser.error(f"{path} has no time of `xla` for {new[0]}")
        for name, row in workers.each(functools.partial(_row, keep_xla=arguments.keep_xla), left):
            if "xla" not in row["us"]:
                row["us"]["xla"] = rows[name]["us"]["xla"]
            rows[name] = row
            save()
    if path == report.SWEEP_RESULTS:
        report.main()
    if found := list(faults({name: rows[name] for name in names if name in rows})):
        sys.exit("\n".join(found))


def faults(rows: dict[str, Any]) -> Iterator[str]:
    """The cases whose backends disagree, or where `auto` loses to `xla` or by 5% to a kernel."""
    for name, row in rows.items():
        auto, times = row["auto"], row["us"]
        if not row["error"] <= measure.max_error(name):
            yield f"{name}: a kernel is {row['error']} from the last backend"
        if auto not in times:
            yield f"{name}: auto takes {auto}, which was not timed"
        elif times[auto] > min(_MARGIN * min(times.values()), times["xla"]):
            yield f"{name}: auto takes {auto}, and the times are {times}"


def _row(name: str, keep_xla: bool) -> dict[str, Any]:
    """Times a case. `xla` runs in any event if there are not two kernels to compare."""
    call = cases(shrink())[name]
    programs: dict[str, jax.stages.Compiled] = {}
    for backend in _BACKENDS if jax.default_backend() == "gpu" else _BACKENDS[1:]:
        if backend == "xla" and keep_xla and len(programs) > 1:
            continue
        try:
            programs[backend] = call.prepare(backend)
        except NotImplementedError:
            continue
    *others, standard = programs.values()
    errors = [measure.error(call, run, standard) for run in others]
    times = {key: measure.microseconds(call, key, run) for key, run in programs.items()}
    return {
        "auto": call.backend(),
        "floor_us": floors.microseconds(call),
        "error": float(np.max(errors, initial=0)),  # Unlike `max`, it keeps a NaN.
        "us": times,
    }


if __name__ == "__main__":
    main()
