"""The program `batchctl`, which loads and runs `cli.main`."""

import gc


def main() -> None:
    gc.disable()  # Loading leaves no garbage, and looking for some would take a tenth of a command's time.
    from batchctl.cli import main as command

    gc.freeze()
    gc.enable()
    command.main()


if __name__ == "__main__":
    main()
