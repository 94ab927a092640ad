"""The manual and the shipped samples say what the code does."""

import math
import os
import re
import runpy
import subprocess
from pathlib import Path

import pytest

from acmd import arguments
from acmd.config.options import Options
from acmd.config.settings import Files
from acmd.ctl.main import COMMANDS
from acmd.lookup.terms import CONFIRMED_FOR_S
from acmd.node.resolver import LONGEST_HOLD_S
from acmd.paths.keys import SA_AGE_S
from tests.demo import BIN, simulated_daemon

ROOT = Path(__file__).resolve().parents[2]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
ENGINEERING = sorted((ROOT / "docs/engineering").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL, *ENGINEERING]
generate = runpy.run_path(str(ROOT / "docs/man/generate.py"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def links(page):
    """Each link within the project, as a file and an anchor, which may be empty."""
    targets = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in targets]


def anchors(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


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


def assert_runs_as_shown(session, run_dir):
    """The session's first command starts a daemon in the background."""
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    lines = session.replace("/tmp/acmd", str(run_dir)).splitlines()
    commands = [line[2:] for line in lines if line.startswith("$ ")]
    assert commands[0].endswith("&")
    # A person takes a moment to type the second command.
    wait = f"until [ -S {run_dir}/acmd.sock ]; do sleep 0.1; done; sleep 0.5"
    script = "\n".join([commands[0], wait, *commands[1:], "kill %1", "wait"])
    printed = subprocess.run(["bash", "-c", script], env=env, stdout=subprocess.PIPE, text=True, timeout=60).stdout
    assert without_times(printed) == without_times("\n".join(line for line in lines if not line.startswith("$ ")))


def test_readme_examples(short_dir):
    (session,), (program,) = blocks("README.md", "console"), blocks("README.md", "python")
    (short_dir / "example.py").write_text(program.replace("/tmp/acmd", str(short_dir)))
    assert_runs_as_shown(f"{session}$ python /tmp/acmd/example.py\n{program.rpartition('# ')[2]}", short_dir)


def test_acmctl_example(short_dir):
    set_up = re.search(r"`(acmd --simulate .*?)` and `(.*?)`", (ROOT / "docs/acmctl.md").read_text())
    (session,) = blocks("docs/acmctl.md", "console")
    assert_runs_as_shown(f"$ {set_up[1]}\n$ {set_up[2]}\n{session}", short_dir)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    assert {file for file, _ in links(page) if not file.exists()} == set()
    assert [(file, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)] == []


@pytest.mark.parametrize(("index", "pages"), [("README.md", MANUAL), ("docs/engineering/architecture.md", ENGINEERING)])
def test_each_page_is_in_its_index(index, pages):
    assert set(pages) - {ROOT / index} <= {file for file, _ in links(ROOT / index)}


def test_pages_that_the_code_names_exist():
    files = [*ROOT.glob("acmd/**/*.py"), *ROOT.glob("tests/**/*.py"), *ROOT.glob("conf/*"), *ROOT.glob("systemd/*.s*")]
    named = {name for file in files for name in re.findall(r"docs/[\w/]+\.md", file.read_text())}
    assert named and {name for name in named if not (ROOT / name).exists()} == set()


def test_each_flag_of_the_daemon_is_documented():
    flags = set(re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*", arguments.build_parser().format_usage())) - {"-h"}
    section = (ROOT / "docs/configuration.md").read_text().partition("## Command line")[2]
    assert flags == set(re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*", re.sub(r"\]\(.*?\)", "", section)))


def test_the_promises_and_the_sysctls_have_the_shipped_values():
    promises = (ROOT / "docs/promises.md").read_text()
    assert f"other partitions | Within {math.ceil(CONFIRMED_FOR_S)} s" in promises
    assert f"Within {SA_AGE_S / 60:g} minutes" in promises
    assert f"the kernel's within {LONGEST_HOLD_S:g} s" in promises
    assert re.sub(r"#.*\n", "", (ROOT / "conf/10-acmd.conf").read_text()) in blocks("docs/launches.md", "text")
