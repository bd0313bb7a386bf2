"""Writes the man pages and shell completions from the command's own --help, so none goes stale.

    manual.py FOLDER COMMAND...

FOLDER is laid out as PREFIX/share. COMMAND runs rankscope, through an emulator if need be.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

OPTION = re.compile(r"^  (?:-(\w), |    )--([\w-]+)(\[?)=?([^\s\]]*)\]?\s+(\S.*)$", re.M)
PATHS = {"FILE", "PATH", "OUT", "FOLDER", "DIR"}
ABOUT = r"""
.SH EXIT STATUS
An error exits 2, with one line that names the cause.
\fBwhy\fR exits 0 if the job is healthy, 1 with a finding, and 3 with too little data.
\fBrun\fR exits as its job did.
.SH ENVIRONMENT
.TP
.B RANKSCOPE_SOCKET
The monitor's socket, by default \fI/run/rankscope/monitor.sock\fR.
.TP
.BR RANKSCOPE_JOB ", " RANKSCOPE_ATTEMPT
A trainer's job, and which restart of it this is; else what its launcher says.
.TP
.B RANKSCOPE_HOOK
If 1, Python traces PyTorch with no change to the program.
.TP
.B RANKSCOPE_DEVICE_TIMES
If 0, that hook records no timing events on a GPU or NPU.
.SH SEE ALSO
The manual, in \fIshare/doc/rankscope\fR under the installation's prefix.
"""


class Option(NamedTuple):
    letter: str
    name: str
    bracket: str  # not empty if the value is optional
    value: str
    text: str

    def words(self) -> list[str]:
        """What its value may be, where the help says."""
        if "|" in self.value or self.value.islower():
            return self.value.split("|")
        listed = re.sub(r" \(.*?\)|^.*: |;.*", "", self.text)
        is_list = re.fullmatch(r"([a-z]+, )+[a-z]+ or [a-z]+", listed)
        return re.split(", | or ", listed) if is_list else []


class Command(NamedTuple):
    name: str
    summary: str
    usage: str
    options: list[Option]
    notes: str


def ask(*arguments: str) -> str:
    layout = {"ARGP_HELP_FMT": "rmargin=4000,no-dup-args-note", "LC_ALL": "C"}
    return subprocess.check_output([*sys.argv[2:], *arguments], env=os.environ | layout, text=True)


def read_command(name: str, summary: str) -> Command:
    text = ask(name, "--help")
    usage = text.splitlines()[0].removeprefix(f"Usage: rankscope {name} ")
    options = [Option(*fields) for fields in OPTION.findall(text)]
    return Command(name, summary, usage, options, text.split("Show this help")[-1].strip())


def roff(text: str) -> str:
    escaped = text.replace("\\", r"\e").replace("-", r"\-")
    return r"\&" + re.sub(r"`(.*?)`", r"\\fB\1\\fR", escaped)


def page(name: str, summary: str, usage: str, body: str) -> str:
    built = time.gmtime(float(os.environ.get("SOURCE_DATE_EPOCH") or time.time()))
    return (
        f'.TH {name.upper()} 1 {time.strftime("%Y-%m-%d", built)} "{ask("--version").strip()}"\n'
        f".nh\n.ad l\n.SH NAME\n{name} \\- {roff(summary[0].lower() + summary[1:].rstrip('.'))}\n"
        f".SH SYNOPSIS\n.B {name.replace('-', ' ')}\n{roff(usage)}\n{body}"
    )


def command_page(command: Command) -> str:
    body = f".SH DESCRIPTION\n{roff(command.summary)}\n"
    body += f"{roff(command.notes)}\n" if command.notes else ""
    body += ".SH OPTIONS\n"
    for option in command.options:
        names = f"`-{option.letter}`, " * bool(option.letter) + f"`--{option.name}`"
        value = f"=\\fI{roff(option.value)}\\fR" if option.value else ""
        body += f".TP\n{roff(names)}{f'[{value}]' if option.bracket else value}\n"
        body += f"{roff(option.text)}\n"
    body += ".SH SEE ALSO\n.BR rankscope (1)\n"
    return page(f"rankscope-{command.name}", command.summary, command.usage, body)


def bash(commands: list[Command]) -> str:
    cases = []
    for command in commands:
        for option in command.options:
            if option.value:
                names = [f"--{option.name}", *[f"-{option.letter}"] * bool(option.letter)]
                keys = [f"{command.name},{name}=" for name in names[:1]]
                keys += [] if option.bracket else [f"{command.name},{name}" for name in names]
                action = f"words='{' '.join(option.words())}'"
                cases.append(f"{'|'.join(keys)}) {'files=1' if option.value in PATHS else action}")
        names = [f"--{option.name}" for option in command.options]
        cases.append(f"{command.name},*) [[ $word == -* ]] && words='{' '.join(names)}' || files=1")
    table = "".join(f"        {case} ;;\n" for case in cases)
    return f"""\
_rankscope() {{
    local word=${{COMP_WORDS[COMP_CWORD]}} before=${{COMP_WORDS[COMP_CWORD - 1]}} words= files= i

    for ((i = 2; i < COMP_CWORD; i++)); do
        if [[ ${{COMP_WORDS[i]}} == -- ]]; then
            declare -F _command_offset >/dev/null && _command_offset $((i + 1))
            return
        fi
    done
    if [[ $word == = ]]; then
        word= before+==
    elif [[ $before == = ]]; then
        before=${{COMP_WORDS[COMP_CWORD - 2]}}=
    fi
    if ((COMP_CWORD == 1)); then
        words='{" ".join(command.name for command in commands)} --help --version'
    else
        case ${{COMP_WORDS[1]}},$before in
{table}        esac
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
    [[ -z $files ]] || compopt -o default
}}
complete -F _rankscope rankscope
"""


def quoted(text: str) -> str:
    return "'" + text.replace("'", r"'\''") + "'"


def zsh_option(option: Option, prefix: str, joint: str) -> str:
    text, value = (re.sub(r"([][:\\])", r"\\\1", part) for part in (option.text, option.value))
    if not value:
        return quoted(f"*{prefix}[{text}]")
    words = f"({' '.join(option.words())})" if option.words() else " "
    action = "_files" if value in PATHS else words
    optional = bool(option.bracket)
    return quoted(f"*{prefix}{joint}{'-' * optional}[{text}]:{':' * optional}{value}:{action}")


def zsh(commands: list[Command]) -> str:
    listed = "".join(f"    {quoted(f'{c.name}:{c.summary}')}\n" for c in commands)
    cases = ""
    for command in commands:
        specs = [zsh_option(o, f"--{o.name}", "=") for o in command.options]
        specs += [zsh_option(o, f"-{o.letter}", "+") for o in command.options if o.letter]
        specs.append("'*:file:_files'")
        cases += (
            f"{command.name})\n    " + " \\\n        ".join(["_arguments -S", *specs]) + " ;;\n"
        )
    return f"""\
#compdef rankscope
local -a subcommands=(
{listed})
if ((CURRENT == 2)); then
    _describe command subcommands
    return
fi
local -i dashes=$words[(i)--]
if ((dashes < CURRENT)); then
    shift $dashes words
    ((CURRENT -= dashes))
    _normal
    return
fi
shift words
((CURRENT--))
case $words[1] in
{cases}esac
"""


def main() -> None:
    overview = ask("--help")
    commands = [read_command(*row) for row in re.findall(r"^  (\w+) +(.+)$", overview, re.M)]
    listed = "".join(f".TP\n.BR rankscope\\-{c.name} (1)\n{roff(c.summary)}\n" for c in commands)
    body = f".SH COMMANDS\n{listed}{ABOUT.lstrip()}"
    files = {f"man/man1/rankscope-{c.name}.1": command_page(c) for c in commands} | {
        "man/man1/rankscope.1": page(
            "rankscope", overview.splitlines()[1], "COMMAND [OPTION...]", body
        ),
        "bash-completion/completions/rankscope": bash(commands),
        "zsh/site-functions/_rankscope": zsh(commands),
    }
    for name, text in files.items():
        path = Path(sys.argv[1], name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


if __name__ == "__main__":
    main()
