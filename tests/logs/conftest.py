import pytest

from support.logs import lines_of, said, shop, trained_on


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Its last lines are held out for validation, and are the only ones of their kind."""
    lines = [*lines_of(shop, 600), *[said("INFO journal: rotated")] * 5]
    return trained_on(tmp_path_factory.mktemp("shop") / "shop.log", lines, steps=60)
