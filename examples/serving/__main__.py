"""Serves prompts together, and streams the answers in their order."""

import argparse
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import recurrent_jax as rj
from examples.serving import loading, model
from examples.serving.engine import Engine, Request, Settings
from examples.serving.text import Text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Explain in two sentences why the sky is blue.",
)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.serving", description=__doc__)
    add = parser.add_argument
    add("prompts", nargs="*", help="text; or with --ids or --random, tokens such as '5 1 7'")
    add("--model", default=MODEL, help="a folder or a model's name (%(default)s)")
    add("--ignore", action="append", default=[], help="an entry of config.json to leave out")
    add("--random", action="store_true", help="use a small hybrid model with random weights")
    add("--ids", action="store_true", help="read and write tokens, with no tokenizer")
    add("--max-new", type=int, default=64, help="the most tokens in an answer (%(default)s)")
    add("--drafts", type=int, default=3, help="0 turns speculation off (%(default)s)")
    add("--temperature", type=float, default=0, help="0, the default, takes the likeliest tokens")
    add("--seed", type=int, help="makes the samples repeat")
    add("--dtype", choices=("float32", "bfloat16"), default="float32")
    try:
        serve(parser.parse_args(argv))
    except (OSError, TypeError, ValueError, NotImplementedError) as error:
        sys.exit(" ".join([f"error: {error}", *getattr(error, "__notes__", ())]))


def serve(arguments: argparse.Namespace) -> None:
    text, dtype = None, jnp.dtype(arguments.dtype)
    print("Loading and compiling…", file=sys.stderr)
    if arguments.random:
        network, weights = model.random_hybrid(dtype=dtype)
    else:
        pretrained = rj.layers.Pretrained(arguments.model, ignore=arguments.ignore)
        text = None if arguments.ids else Text(pretrained)
        network, weights = loading.load(pretrained, dtype, scan=jax.default_backend() == "cpu")
    titles = arguments.prompts or (PROMPTS if text else _token_prompts(len(weights["embedding"])))
    prompts = [text.encode(title) if text else list(map(int, title.split())) for title in titles]

    context = max(map(len, prompts)) + max(arguments.max_new, 1)
    pages = Settings.requests * (context // Settings.block + 1)
    engine = Engine(
        network, weights, Settings(context=context, pages=pages, drafts=arguments.drafts)
    )
    options = {"temperature": arguments.temperature, "seed": arguments.seed}
    stop = text.stop if text else ()
    requests = [engine.submit(prompt, arguments.max_new, stop, **options) for prompt in prompts]
    began = time.perf_counter()
    for title, request in zip(titles, requests, strict=True):
        print(f"> {title}")
        _follow(engine, request, text.speller() if text else "{} ".format)
    seconds = time.perf_counter() - began
    counts = ", ".join(f"{name} {count}" for name, count in engine.stats.items())
    print(f"{sum(len(r.output) for r in requests)} tokens in {seconds:.1f} s; {counts}")


def _token_prompts(vocabulary: int) -> list[str]:
    """They share their first tokens, so the later ones hit the prefix cache."""
    shared, *endings = np.random.default_rng(0).integers(vocabulary, size=(7, 32))
    return [" ".join(map(str, [*shared, *ending[:5]])) for ending in endings]


def _follow(engine: Engine, request: Request, spell: Callable[[int], str]) -> None:
    """Prints one request's answer as it grows. The others run beside it."""
    shown = 0
    while not request.done or shown < len(request.output):
        if shown == len(request.output):
            engine.step()
        print("".join(map(spell, request.output[shown:])), end="", flush=True)
        shown = len(request.output)
    print("\n")


if __name__ == "__main__":
    main()
