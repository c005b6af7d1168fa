import pytest

import tests.fixtures.runtimes  # noqa: F401 (turns off the runtimes' telemetry)
from bench import report


def pytest_addoption(parser):
    parser.addoption("--wide", action="store_true", help="also time the sweep over sizes, classes, layouts and types")
    parser.addoption("--smoke", action="store_true", help="run one tiny case of each operation once, to try the code")


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    runs = [run.as_dict(include_data=False) for run in config._benchmarksession.benchmarks if run.stats.data]
    if runs:
        terminalreporter.write_line("\n" + report.table(runs))
