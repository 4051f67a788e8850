"""Dependencies of old releases that can no longer be installed safely."""

import importlib.util
import sys
import types


def supply_empty_modules() -> None:
    # outlines imports pyairports, whose name has since passed to an unrelated upload.
    if importlib.util.find_spec("pyairports") is None:
        airports = types.ModuleType("pyairports.airports")
        vars(airports)["AIRPORT_LIST"] = []
        sys.modules["pyairports.airports"] = airports
        sys.modules["pyairports"] = package = types.ModuleType("pyairports")
        package.__spec__ = importlib.util.spec_from_loader("pyairports", None)
