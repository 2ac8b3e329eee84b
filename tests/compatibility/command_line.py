"""The facts of the command line, read from the short help of each command."""

import re
from collections.abc import Callable, Iterator

# Gives the text of `-h` for the words of a command, such as ["nodes", "add"].
Help = Callable[[list[str]], str]

# An entry of the help goes on until the next line that is indented by at most six spaces.
ENTRY = re.compile(r"^ {2,6}(\S.*(?:\n {7,}.*)*)", re.MULTILINE)
# A list of commands has any heading, and its first entry is a word, not a flag or an argument.
COMMANDS = re.compile(r"^\S.*:\n(  [a-z].*\n(?: .*\n)*)", re.MULTILINE)
FLAG = re.compile(r"(?:(?P<short>-\w), )?(?P<long>--[\w-]+)(?P<value> <| ?\[=?<)?")
USAGE = re.compile(r"^Usage: (.*)", re.MULTILINE)


def command_facts(help_of: Help, words: list[str]) -> Iterator[str]:
    """The facts of one command, and of all the commands under it."""
    command = " ".join(["tightknit", *words])
    text = help_of(words)
    yield f"{command}: exists"
    yield from required_arguments(command, USAGE.findall(text)[0])

    position = 0
    for entry in ENTRY.findall(COMMANDS.sub("", text)):
        if flag := FLAG.match(entry):
            subject = f"{command} {flag['long']}"
            yield from flag_facts(subject, flag)
        elif entry.startswith(("<", "[")):
            position += 1
            subject = f"{command} argument {position}"
            yield f"{subject}: exists"
            if entry.split()[0].endswith("..."):
                yield f"{subject}: may be repeated"
        else:
            continue
        # The help wraps its lines, even within brackets.
        yield from bracketed_facts(subject, " ".join(entry.split()))

    for section in COMMANDS.findall(text):
        for entry in ENTRY.findall(section):
            name = entry.split()[0]
            if name != "help":
                yield from command_facts(help_of, [*words, name])


def required_arguments(command: str, usage: str) -> Iterator[str]:
    """A usage line shows what is optional in square brackets, and a choice as `<--a|--b>`."""
    usage = re.sub(r"\[[^]]*\]", "", usage)
    usage = re.sub(r"(--[\w-]+) <[^>]*>", r"\1", usage)
    position = 0
    for word in usage.split():
        if word.startswith(("--", "<--")) and word != "--":
            yield f"{command}: requires {word}"
        elif word.startswith("<"):
            position += 1
            yield f"{command}: requires argument {position}"


def flag_facts(subject: str, flag: re.Match[str]) -> Iterator[str]:
    if flag["short"]:
        yield f"{subject}: is also {flag['short']}"
    if not flag["value"]:
        yield f"{subject}: takes no value"
    elif "[" in flag["value"]:
        yield f"{subject}: may take a value"
    else:
        yield f"{subject}: takes a value"


def bracketed_facts(subject: str, entry: str) -> Iterator[str]:
    for variable in re.findall(r"(?:\[env: |\$)(TIGHTKNIT_\w+)", entry):
        yield f"{subject}: reads {variable}"
    # A default of several words is a description, which may be reworded.
    for default in re.findall(r"\[default: (\S+)\]", entry):
        yield f"{subject}: defaults to {default}"
    for values in re.findall(r"\[possible values: ([^]]*)\]", entry):
        yield f"{subject}: requires a listed value"
        for value in values.split(","):
            yield f"{subject}: may be {value.strip()}"
