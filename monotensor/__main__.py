"""`python -m monotensor`."""

from monotensor.cli import main

if __name__ == "__main__":
    main()
