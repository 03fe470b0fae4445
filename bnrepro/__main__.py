import gc

from bnrepro.signals import stop_at_once_on_signals


def main() -> None:
    stop_at_once_on_signals()
    gc.set_threshold(50_000)  # imports make objects that last, and looking through them takes a fifth of their time
    from bnrepro import cli

    try:
        cli.main()
    finally:
        gc.freeze()  # or Python would look through them all again as it exits


if __name__ == "__main__":
    main()
