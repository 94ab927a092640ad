import logging

import pytest

from acmd.host import logs

log = logging.getLogger("acmd.test")


@pytest.fixture
def log_file(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    logs.configure(str(tmp_path / "log"), 0, journal=False)
    yield tmp_path / "log"
    logging.root.handlers[0].close()


def test_text_cannot_forge_a_line(log_file):
    log.warning("peer %s", "x\n2030-01-01T00:00:00.000: error: forged\x1b[2J")
    assert log_file.read_text().endswith("peer x\\n2030-01-01T00:00:00.000: error: forged\\x1b[2J\n")
    assert log_file.read_text().count("\n") == 1


def test_flood_of_one_message_hides_no_other(log_file):
    for number in range(10_000):
        log.warning("client %d", number)
    log.warning("port down")
    lines = log_file.read_text().splitlines()
    assert len(lines) < 30 and lines[-1].endswith("port down")


def test_journal_gets_priorities(log_file, capsys):
    logs.configure(None, 1, journal=True)
    log.info("detail")
    log.warning("fault")
    assert capsys.readouterr().err == "<6>detail\n<4>fault\n"


def test_full_disk_costs_only_the_lines(log_file, capsys):
    logs.configure("/dev/full", 0, journal=False)
    log.warning("lost")
    logs.configure(str(log_file), 0, journal=False)
    log.warning("kept")
    assert "kept" in log_file.read_text() and "Traceback" not in capsys.readouterr().err
