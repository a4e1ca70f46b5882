"""A fixture that runs a command in this process."""

from types import SimpleNamespace

import pytest

from loopwright import cli


@pytest.fixture
def run_cli(working_directory, monkeypatch, capfd):
    """Return a function that runs a command in the test module's `working_directory` fixture."""
    monkeypatch.chdir(working_directory)

    def run_cli(line, *extra_arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            cli.main([*line.split(), *map(str, extra_arguments)])
        out, err = capfd.readouterr()
        assert "\x1b" not in out + err
        return SimpleNamespace(code=exit_info.value.code, out=out, err=err)

    return run_cli
