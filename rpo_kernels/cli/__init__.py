"""The `rpo-kernels` command. This module imports no dependency, so that `--help` answers at once."""

import sys
from importlib import import_module
from types import ModuleType

from .usage import COMMAND_HELP, MAIN_HELP, UsageError


def main(argv: list[str] | None = None) -> None:
    """Run a subcommand. A `UsageError` exits with status 1 and one line."""
    command, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print(MAIN_HELP)
        elif command not in COMMAND_HELP:
            raise UsageError(f"{command!r} is not a command. Choose from {', '.join(COMMAND_HELP)}.")
        elif {"-h", "--help"} & set(flags):
            print(COMMAND_HELP[command])
        else:
            import_command(command).run_command(flags)
    except UsageError as error:
        raise SystemExit(f"error: {' '.join(str(error).split())}") from None
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(130) from None


def import_command(command: str) -> ModuleType:
    try:
        return import_module(f"{__name__}.{command}")
    except ImportError as error:
        raise UsageError(f"{command} needs the extra rpo_kernels[trl]: {error}") from error
