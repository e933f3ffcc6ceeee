"""`python -m monai_nanguard` is the `nanguard` command."""

from monai_nanguard.cli import main

if __name__ == "__main__":
    main()
