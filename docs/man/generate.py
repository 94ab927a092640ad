"""Make the man pages and the shell completion from the real parsers and options.

generate.py DIR          write them under DIR
generate.py --refresh    rewrite conf/ibacm_opts.cfg and the table in docs/configuration.md
"""

import re
import sys
import textwrap
from pathlib import Path

import shtab
from argparse_manpage.manpage import Manpage

from acmd import __version__, arguments
from acmd.config.options import AT_RESTART, IGNORED_OPTIONS, OPTIONS, RESTARTS_PORTS
from acmd.ctl import arguments as ctl_arguments

ROOT = Path(__file__).resolve().parents[2]
SEE_ALSO = ".SH SEE ALSO\n.BR acmd (8),\n.BR acmctl (1),\n.BR ibacm_opts.cfg (5)\n"
EFFECTS = {AT_RESTART: "Needs a restart.", RESTARTS_PORTS: "A reload that changes it empties the caches."}


def roff(text):
    return text.replace("\\", r"\e").replace("-", r"\-")


def command_page(parser, section, summary):
    data = {"project_name": "acmd", "manual_section": section, "manual_title": "acmd", "version": __version__}
    parser.man_short_description = summary
    return str(Manpage(parser, format="single-commands-section", _data=data)) + "\n" + SEE_ALSO


def options_page():
    lines = [
        f'.TH IBACM_OPTS.CFG 5 "" "acmd {__version__}" acmd',
        ".SH NAME",
        r"ibacm_opts.cfg \- options of acmd",
        ".SH DESCRIPTION",
        "/etc/rdma/ibacm_opts.cfg holds a name and a value on each line. # starts a comment.",
        "A bad line is reported and the default applies;",
        roff("acmd --check-config lists such lines. acmctl reload reads the file again."),
        ".SH OPTIONS",
    ]
    for option in OPTIONS.values():
        text = f"{option.meaning} Values: {option.kind.valid}. {EFFECTS.get(option.effect, '')}"
        lines += [".TP", f"\\fB{option.name}\\fR ({roff(option.default or 'unset')})", roff(text.strip())]
    lines.append(".SH ACCEPTED AND IGNORED")
    for option in IGNORED_OPTIONS:
        lines += [".TP", f".B {option.name}", roff(option.meaning)]
    return "\n".join(lines) + "\n" + SEE_ALSO


def sample_options():
    blocks = ["# /etc/rdma/ibacm_opts.cfg for acmd. The file is optional, and each value shown is the default.\n"]
    for option in OPTIONS.values():
        comment = textwrap.fill(f"{option.meaning} Values: {option.kind.valid}.", 100)
        blocks.append(f"{textwrap.indent(comment, '# ')}\n#{option.name} {option.default or ''}".rstrip() + "\n")
    return "\n".join(blocks)


def configuration_page():
    rows = ["| Option | Default | Values | Change needs | Meaning |", "|---|---|---|---|---|"]
    for option in OPTIONS.values():
        needs = {AT_RESTART: "restart", RESTARTS_PORTS: "reload*"}.get(option.effect, "reload")
        rows.append(
            f"| `{option.name}` | {option.default or 'unset'} | {option.kind.valid} | {needs} | {option.meaning} |"
        )
    rows += [f"| `{option.name}` | | | | Ignored. {option.meaning} |" for option in IGNORED_OPTIONS]
    page = (ROOT / "docs/configuration.md").read_text()
    return re.sub(r"^\| Option \| Default.*\n(\|.*\n)*", lambda _: "\n".join(rows) + "\n", page, flags=re.MULTILINE)


def derived_sources():
    return {"conf/ibacm_opts.cfg": sample_options(), "docs/configuration.md": configuration_page()}


def installed_files():
    return {
        "man1/acmctl.1": command_page(ctl_arguments.build_parser(), 1, "inspect and control acmd"),
        "man5/ibacm_opts.cfg.5": options_page(),
        "man8/acmd.8": command_page(arguments.build_parser(), 8, "InfiniBand address and path resolver"),
        "completion/acmctl.bash": shtab.complete(ctl_arguments.build_parser(), "bash"),
        "completion/_acmctl": shtab.complete(ctl_arguments.build_parser(), "zsh"),
    }


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folder, files = (ROOT, derived_sources()) if sys.argv[1] == "--refresh" else (Path(sys.argv[1]), installed_files())
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
