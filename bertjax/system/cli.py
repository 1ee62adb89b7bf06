"""What all commands share: logging, the config flags, and errors that end without a traceback."""

import argparse
import gc
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence

from bertjax.errors import EXIT_FAILED, EXIT_RETRY, Retry, UserError, describe
from bertjax.system import progress, runtime

Main = Callable[[Sequence[str] | None], None]

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Importing and tracing make very many, and little garbage.


def run(main: Main, argv: Sequence[str] | None = None) -> int:
    """Runs a command's `main` and returns its exit code."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    os.environ.setdefault(runtime.LOG_LEVEL, runtime.ERRORS_ONLY)
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Unused here, and announced at any log level.
    # When a checkpoint fails, Orbax leaves a task behind for every array, and asyncio prints a traceback for each.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback for each error that it also raises.
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    log = logging.getLogger("bertjax")
    log.handlers, log.propagate = [progress.log_handler()], False
    log.setLevel(logging.INFO)
    try:
        main(argv)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        log.error("%s", describe(error))
        return EXIT_FAILED
    except Retry as reason:
        log.warning("%s Run the same command to resume.", reason)
        return EXIT_RETRY
    except KeyboardInterrupt:
        log.warning("Interrupted.")
        return 130
    return 0


def config_parser(command: str, description: str | None, main_keys: str = "") -> argparse.ArgumentParser:
    """Returns the parser of a command that takes a config. `main_keys` is shown as written, before the flags."""
    parser = argparse.ArgumentParser(
        prog=f"bertjax {command}",
        usage="%(prog)s --config FILE [--config.KEY=VALUE ...] [options]",
        description=f"{description}\n{main_keys}\nSet any key with --config.KEY=VALUE. docs/config.md lists them all.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--config", required=True, metavar="FILE", help="a shipped config, or a file of your own")
    return parser


def add_workdir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", metavar="DIR", help="default: $BERTJAX_WORKDIR, else runs/<config's name>")


def add_casing(parser: argparse.ArgumentParser) -> None:
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--lowercase", action=switch, help="for a vocabulary that does not store its casing")
    parser.add_argument("--strip-accents", action=switch, help="likewise; default: as --lowercase")


def add_task_file(parser: argparse.ArgumentParser) -> None:
    """Adds --config. A model's folder never names code to run, so the user does."""
    parser.add_argument("--config", metavar="FILE", help="for a task of your own: the config file that defines it")


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> tuple[argparse.Namespace, dict[str, str]]:
    """Returns the ordinary flags, and the --config.KEY=VALUE flags as {KEY: VALUE}."""
    words = iter(sys.argv[1:] if argv is None else argv)
    ordinary, overrides = [], {}
    for word in words:
        if not word.startswith("--config."):
            ordinary.append(word)
            continue
        key, equals, value = word.removeprefix("--config.").partition("=")
        if not equals and (value := next(words, "--")).startswith("--"):
            raise UserError(f"{word} needs a value, as in {word}=VALUE.")
        overrides[key] = value
    return parser.parse_args(ordinary), overrides


def workdir(flags: argparse.Namespace) -> str:
    file, _, argument = os.path.basename(flags.config).partition(":")
    name = file.removesuffix(".py")
    if argument:
        name += f"-{argument}"
    return flags.workdir or os.environ.get("BERTJAX_WORKDIR") or f"runs/{name}"
