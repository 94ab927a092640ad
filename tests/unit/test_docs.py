"""The manual and the shipped samples say what the code does."""

import os
import re
import runpy
import subprocess
from pathlib import Path

import pytest

from acmd.config.options import Options
from acmd.config.settings import Files
from acmd.ctl.main import COMMANDS
from tests.demo import BIN, simulated_daemon

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
generate = runpy.run_path(str(ROOT / "docs/man/generate.py"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def without_times(text):
    return re.sub(r"[\d.]+ m?s\b", "TIME", text).split()


def test_derived_files_are_current():
    """If not, run docs/man/generate.py --refresh."""
    for name, text in generate["derived_sources"]().items():
        assert (ROOT / name).read_text() == text


def test_samples_load_with_their_lines_uncommented(tmp_path):
    for name in ("ibacm_opts.cfg", "ibacm_addr.cfg"):
        (tmp_path / name).write_text(re.sub(r"(?m)^#(\w\S* +\S)", r"\1", (ROOT / "conf" / name).read_text()))
    settings = Files(directory=tmp_path).read()
    assert (settings.options, settings.problems, len(settings.assignments)) == (Options(), [], 2)


def test_man_pages_render_cleanly_and_completion_completes(tmp_path):
    files = generate["installed_files"]()
    for name, text in files.items():
        if name.startswith("man"):
            done = subprocess.run(["man", "--warnings", "-l", "-"], input=text, capture_output=True, text=True)
            assert done.stderr == "" and "SEE ALSO" in done.stdout
    assert all(f"acmctl {command}".replace("-", r"\-") in files["man1/acmctl.1"] for command in COMMANDS)
    (tmp_path / "completion").write_text(files["completion/acmctl.bash"])
    script = '. ./completion; COMP_WORDS=(acmctl ex); COMP_CWORD=1; _shtab_acmctl; echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True) == "explain\n"


def test_alert_rules_are_valid_and_use_real_metrics(short_dir):
    rules = ROOT / "conf/acmd-alerts.yml"
    subprocess.run(["promtool", "check", "rules", rules], check=True)
    with simulated_daemon(short_dir):
        metrics = subprocess.check_output([BIN / "acmctl", "--run-dir", short_dir, "metrics"], text=True)
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    names = set(re.findall(r"^# TYPE (\w+)", metrics, re.MULTILINE))
    assert set(re.findall(r"acmd_\w+", rules.read_text())) < names
    assert names == set(re.findall(r"`(acmd_\w+)`", (ROOT / "docs/monitoring.md").read_text()))


def test_readme_examples(short_dir):
    """Each console block runs as shown, and prints what is shown; so does the Python one."""
    (session,), (program,) = blocks("README.md", "console"), blocks("README.md", "python")
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    lines = session.replace("/tmp/acmd", str(short_dir)).splitlines()
    commands = [line[2:] for line in lines if line.startswith("$ ")]
    assert commands[0].endswith("&")
    # A person takes a moment to type the second command.
    wait = f"until [ -S {short_dir}/acmd.sock ]; do sleep 0.1; done; sleep 0.5"
    python = f"python -c '{program.replace('/tmp/acmd', str(short_dir))}'"
    script = "\n".join([commands[0], wait, *commands[1:], python, "kill %1", "wait"])
    printed = subprocess.run(["bash", "-c", script], env=env, stdout=subprocess.PIPE, text=True, timeout=60).stdout
    shown = [line for line in lines if not line.startswith("$ ")] + [program.rpartition("# ")[2]]
    assert without_times(printed) == without_times("\n".join(shown))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
