"""The entry point of the `bnrepro` command."""

import gc

from bnrepro.signals import stop_at_once_on_signals


def main() -> None:
    """Handle signals first, so that Ctrl-C works during the imports, and then run the command line."""
    stop_at_once_on_signals()
    gc.set_threshold(50_000)  # imports make objects that last, and looking through them takes a fifth of their time
    from bnrepro import cli

    try:
        cli.main()
    finally:
        gc.freeze()  # or Python would look through them all again as it exits


if __name__ == "__main__":
    main()
