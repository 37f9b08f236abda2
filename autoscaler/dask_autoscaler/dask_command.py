"""Reads the `dask worker` or `dask scheduler` command of a pod, however it was written."""

import math
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile, zip_longest
from typing import Literal, get_args

from dask_autoscaler.kube.objects import Container, EnvVar, PodSpec
from dask_autoscaler.units import parse_quantity

Role = Literal["worker", "scheduler"]

_SHELL_COMMAND_FLAG = re.compile(r"-[a-z]*c")
_KUBERNETES_VARIABLE = re.compile(r"\$\(([\w.-]+)\)")
_SHELL_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]{0,500}+))?\})")
_ASSIGNMENT = re.compile(r"\w+=")
# The old name by itself, and not as part of an address, a folder or a longer name.
_OLD_PROGRAM = re.compile(r"(?<![-\w])(?<!//)dask-(scheduler|worker)(?![-\w.:/])")
_NEW_PROGRAM = re.compile(r"\bdask (scheduler|worker)\b")
_SEPARATORS = {";", "&", "&&", "|", "||"}
# Longer arguments are cut off here, so that a huge one cannot block the operator's event loop.
_LONGEST_WORD = 20_000
_MOST_SUBSTITUTED = 5 * _LONGEST_WORD


@dataclass(frozen=True)
class Command:
    """A container's Dask command: the flags after the program's name, and the variables whose values are known."""

    container: Container
    flags: Mapping[str, str]
    env: Mapping[str, str]
    # "cuda" for `dask cuda worker`, "spec" for `dask spec`, and otherwise empty.
    program: str = ""

    def number(self, *names: str) -> int | None:
        """The value of the first of these flags that is given as an integer."""
        for name in names:
            if re.fullmatch(r"-?[0-9]{1,9}", self.flags.get(name, "")):
                return int(self.flags[name])
        return None


class _Substitution:
    """Puts in the values of one pod's variables.

    Variables that refer to each other can turn a small spec into gigabytes. So once `_MOST_SUBSTITUTED` characters
    have been put in, further references stay as they are written.
    """

    def __init__(self) -> None:
        self._room = _MOST_SUBSTITUTED

    def as_kubernetes(self, text: str, env: Mapping[str, str]) -> str:
        """For `$(NAME)`."""
        return self._substitute(_KUBERNETES_VARIABLE, text, lambda match: env.get(match[1], match[0]))

    def as_shell(self, script: str, env: Mapping[str, str]) -> str:
        """For `$NAME`, `${NAME}` and `${NAME:-default}`."""
        return self._substitute(
            _SHELL_VARIABLE, script, lambda match: env.get(match[1] or match[2]) or match[3] or match[0]
        )

    def _substitute(self, reference: re.Pattern[str], text: str, value_of: Callable[[re.Match[str]], str]) -> str:
        def value_if_it_fits(match: re.Match[str]) -> str:
            value = value_of(match)
            self._room -= len(value)
            return value if self._room >= 0 else match[0]

        text = text[:_LONGEST_WORD]
        return reference.sub(value_if_it_fits, text)[:_LONGEST_WORD] if "$" in text else text


def find_command(spec: PodSpec, role: Role, pod_name: str = "") -> Command:
    """The command that runs Dask in this role. Failing that, of a container named after the role, or of the first."""
    guesses, substitution = [], _Substitution()
    for container in spec.containers or (Container(),):
        env = _environment(container, pod_name, substitution)
        words = [substitution.as_kubernetes(word, env) for word in (*container.command, *container.args)]
        words = _unwrap_shell(words, env, substitution)
        start = _find_program(words, role)
        if start is not None:
            assigned = dict(word.split("=", 1) for word in words[:start] if _ASSIGNMENT.match(word))
            return Command(container, _flags(words[start + 1 :]), env | assigned, _variant(words[: start + 1]))
        guesses.append(Command(container, _flags(words), env))
    return next((guess for guess in guesses if role in guess.container.name), guesses[0])


def old_program_role(container: Container, is_command_missing: bool, role: str) -> str:
    """`worker` or `scheduler` if the container may run `dask-worker` or `dask-scheduler`, and otherwise empty.

    A script in the image cannot be seen. If that could not find a command, the pod's `role` is the best guess.
    """
    text = " ".join([*container.command, *container.args, *(str(variable.value) for variable in container.env)])
    if _NEW_PROGRAM.search(text):
        return ""
    if mentioned := _OLD_PROGRAM.findall(text):
        return role if role in mentioned else str(mentioned[0])
    return role if is_command_missing and role in get_args(Role) else ""


def _find_program(words: Sequence[str], role: Role) -> int | None:
    """The index of the word that starts Dask: `dask-worker`, or the `worker` of `dask worker`."""
    programs = {f"dask-{role}", f"dask-cuda-{role}", f"distributed.cli.dask_{role}"}
    subcommands: set[str] = {role}
    if role == "worker":
        programs |= {"dask-spec", "distributed.cli.dask_spec", "dask_cuda.cli.dask_cuda_worker"}
        subcommands.add("spec")
    names = [word.rpartition("/")[2] for word in words]
    for position, name in enumerate(names):
        # A subcommand can come first, where the image's entrypoint is `dask`.
        follows_dask = position == 0 or names[position - 1] in ("dask", "cuda", "dask-cuda", "dask_cuda.cli")
        if name in programs or (name in subcommands and follows_dask):
            return position
    return None


def _variant(words: Sequence[str]) -> str:
    """The value of `Command.program`, from the words up to and including the program's name."""
    names = [word.rpartition("/")[2] for word in words[-2:]]
    if names[-1].endswith("spec"):
        return "spec"
    return "cuda" if "cuda" in (names[0] if names[-1] == "worker" else names[-1]) else ""


def _flags(words: Sequence[str]) -> dict[str, str]:
    arguments = list(takewhile(lambda word: word not in _SEPARATORS, words))
    flags = {}
    for word, following in zip_longest(arguments, arguments[1:], fillvalue=""):
        if word.startswith("--"):
            name, equals_sign, value = word.partition("=")
            flags[name] = value if equals_sign else "" if following.startswith("--") else following
    return flags


def _unwrap_shell(words: list[str], env: Mapping[str, str], substitution: _Substitution) -> list[str]:
    """For `sh -c SCRIPT`, the words of the script."""
    for position, word in enumerate(words[:-1]):
        if _SHELL_COMMAND_FLAG.fullmatch(word):
            return [*_split_script(substitution.as_shell(words[position + 1], env)), *words[position + 2 :]]
    return words


def _split_script(script: str) -> list[str]:
    lines = [line for line in script.replace("\\\n", " ").splitlines() if not line.lstrip().startswith("#")]
    lexer = shlex.shlex(" ; ".join(lines), posix=True, punctuation_chars=";&|")
    lexer.whitespace_split, lexer.commenters = True, ""
    words: list[str] = []
    with suppress(ValueError):  # an unclosed quote: keep what came before it
        words.extend(lexer)
    return words


def _environment(container: Container, pod_name: str, substitution: _Substitution) -> dict[str, str]:
    env: dict[str, str] = {}
    for variable in container.env:
        if variable.value_from is None:
            env[variable.name] = substitution.as_kubernetes(str(variable.value), env)
        elif value := _downward_value(variable, container, pod_name):
            env[variable.name] = value
    return env


def _downward_value(variable: EnvVar, container: Container, pod_name: str) -> str:
    """What the downward API gives the variable, if that is the pod's name or one of its requests or limits."""
    source = variable.value_from or {}
    if source.get("fieldRef", {}).get("fieldPath") == "metadata.name":
        return pod_name
    reference = source.get("resourceFieldRef", {})
    section, _, resource = reference.get("resource", "").partition(".")
    amounts = container.resources.limits if section == "limits" else container.resources.requests
    try:
        return str(math.ceil(parse_quantity(amounts[resource]) / (parse_quantity(reference.get("divisor", 1)) or 1)))
    except (KeyError, ValueError):
        return ""
