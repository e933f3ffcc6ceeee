from tests.cli.conftest import nanguard

__all__ = ["nanguard"]
