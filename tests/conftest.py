import os

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI every tier must run, so a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report
