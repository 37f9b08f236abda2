"""Turns a user's pod spec into a valid one with today's Dask commands, and wraps it in a Deployment."""

import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence

from dask_autoscaler.kube.objects import Json

SCHEDULER_ADDRESS = "DASK_SCHEDULER_ADDRESS"
WORKER_NAME = "DASK_WORKER_NAME"


def prepare_pod(spec: Json, restart_policy: str, env: Mapping[str, str]) -> Json:
    """A copy of `spec` with today's Dask commands, and with `env` appended in each container.

    The user's own variables win, and become strings.
    """
    pod = copy.deepcopy(spec) | {"restartPolicy": restart_policy}
    for container in (*pod.get("initContainers", ()), *pod["containers"]):
        rewrite_old_commands(container)
        own = container.get("env", [])
        for variable in own:
            if not isinstance(variable.get("value", ""), str):
                variable["value"] = json.dumps(variable["value"])
        names = {variable["name"] for variable in own}
        if variables := own + [{"name": name, "value": value} for name, value in env.items() if name not in names]:
            container["env"] = variables
    return pod


def container_named(pod: Json, name: str) -> Json:
    containers: list[Json] = pod["containers"]
    return next(container for container in containers if container.get("name", "") == name)


def single_pod_deployment(metadata: Json, selector: Mapping[str, str], template: Json) -> Json:
    # Recreate: a second scheduler must never serve beside the first, and a worker's name cannot be used twice.
    spec = {"replicas": 1, "strategy": {"type": "Recreate"}, "selector": {"matchLabels": selector}}
    return {"metadata": metadata, "spec": spec | {"template": template}}


# Outside a `bin` folder, a file of this name is more likely the user's own script, with no `dask` beside it.
_OLD_PROGRAM = re.compile(r"""(?P<quote>["']?)(?P<dask>(?:\S*/bin/)?dask)-(?P<role>scheduler|worker)(?P=quote)""")
# A probe, hook or script that looks for the process by its old name, or that defines a function of that name.
_NEEDS_OLD_NAME = re.compile(
    r"(grep|pkill|pidof|killall) [^;\n]{0,80}dask-(scheduler|worker)|dask-(scheduler|worker) ?\("
)

# These run the command that follows their own options. `prepare.sh` is the entrypoint of Dask's images.
_LAUNCHERS = {
    *("tini", "dumb-init", "prepare.sh", "env", "nice", "nohup", "numactl", "stdbuf", "taskset", "time", "timeout"),
    *("conda", "mamba", "micromamba", "pipenv", "pixi", "poetry", "uv", "run"),
    *("exec", "if", "then", "elif", "else", "while", "until", "do", "!", "{"),
}
# The launchers' options that take no value. Any other option is assumed to take one.
_SWITCHES = {"--", "--no-capture-output", "--live-stream", "--frozen", "--locked", "--no-sync"}
_ASSIGNMENT_OR_NUMBER = re.compile(r"\w+=|[0-9][-0-9.,]*[smhd]?$")

_SHELLS = {"sh", "ash", "bash", "dash", "ksh", "zsh"}
_SCRIPT_FLAG = re.compile(r"-[a-bd-z]*c[a-z]*")
_PASSES_ARGUMENTS_ON = re.compile(r'(^|exec |[;&\n] ?)"\$@"$')
# Linux starts no program with a longer argument.
_LONGEST_SCRIPT = 128 * 1024
_SHELL_TOKEN = re.compile(
    r"""
      (?P<blank> [ \t]+ | \\\n | \#[^\n]* )
    | (?P<here_document> <<-?[ ]?["']?(?P<end_marker>\w++) .*? \n\t*(?P=end_marker)(?=\n|\Z) )
    | (?P<separator> [;&|(\n] )
    | (?P<word> (?: \$\([^()]*+\) | \\[^\n] | '[^']*+' | `[^`]*+` | "(?:[^"\\]|\\.)*+" | <(?!<) | [^\s;&|(<\\'`"] )++ )
    """,
    re.VERBOSE | re.DOTALL,
)


def rewrite_old_commands(container: Json) -> None:
    """Rewrites `dask-scheduler` and `dask-worker` as `dask scheduler` and `dask worker`.

    Dask has not installed the old programs since 2026.6.0, but `KubeCluster` and many manifests still run them. The
    same words also name hosts, folders and environments, so one is rewritten only where it is plainly the program that
    runs. Any other use stays as it is, and if the container then fails, its condition says what to write.
    """
    command, args = container.get("command") or [], container.get("args") or []
    words = [*command, *args]
    if any(map(_NEEDS_OLD_NAME.search, (*words, *_probes_and_hooks(container)))):
        return
    if change := _find_change(words):
        index, new_words = change
        holder, index = (command, index) if index < len(command) else (args, index - len(command))
        holder[index : index + 1] = new_words


def _probes_and_hooks(container: Json) -> list[str]:
    probes = [container.get(name) for name in ("livenessProbe", "readinessProbe", "startupProbe")]
    hooks = [container.get("lifecycle", {}).get(name) for name in ("postStart", "preStop")]
    return [" ".join(handler.get("exec", {}).get("command", ())) for handler in (*probes, *hooks) if handler]


def _find_change(words: Sequence[str]) -> tuple[int, list[str]] | None:
    """The index of the word to replace, and what replaces it."""
    script = _script_index(words)
    if script is None:
        return _renamed_program(words, start=0)
    if (rewritten := _rewrite_script(words[script])) != words[script]:
        return script, [rewritten]
    if _PASSES_ARGUMENTS_ON.search(words[script].strip()):
        return _renamed_program(words, start=script + 2)  # the word after the script is the shell's own `$0`
    return None


def _renamed_program(words: Sequence[str], start: int) -> tuple[int, list[str]] | None:
    index = _program_index(words, start)
    if index is not None and (old := _OLD_PROGRAM.fullmatch(words[index])):
        return index, [old["quote"] + old["dask"] + old["quote"], old["role"]]
    return None


def _program_index(words: Sequence[str], start: int = 0) -> int | None:
    """Skips variable assignments, and launchers with their options."""
    is_value = False
    for index in range(start, len(words)):
        word, name = words[index], words[index].rpartition("/")[2]
        is_option = word.startswith("-")
        is_launcher = name in _LAUNCHERS or "entrypoint" in name
        if not (is_value or is_option or is_launcher or _ASSIGNMENT_OR_NUMBER.match(word)):
            return index
        is_value = is_option and word not in _SWITCHES and "=" not in word
    return None


def _script_index(words: Sequence[str]) -> int | None:
    """Where the script of `sh -c SCRIPT` is. The flag can come first, if the image's entrypoint is the shell."""
    program = 0 if words and _SCRIPT_FLAG.fullmatch(words[0]) else _program_index(words)
    if program is None or not (words[program].rpartition("/")[2] in _SHELLS or words[program].startswith("-")):
        return None
    flag = next((index for index in range(program, len(words)) if _SCRIPT_FLAG.fullmatch(words[index])), None)
    if flag is None:
        return None
    return next((index for index in range(flag + 1, len(words)) if not words[index].startswith("-")), None)


def _rewrite_script(script: str) -> str:
    if len(script) > _LONGEST_SCRIPT:
        return script
    parts, copied_until = [], 0
    for command in _simple_commands(script):
        if change := _renamed_program([word[0] for word in command], start=0):
            index, new_words = change
            parts += [script[copied_until : command[index].start()], " ".join(new_words)]
            copied_until = command[index].end()
    return "".join([*parts, script[copied_until:]])


def _simple_commands(script: str) -> Iterator[list[re.Match[str]]]:
    """The words of each command. Reading stops at what we cannot follow, such as an unclosed quote."""
    command: list[re.Match[str]] = []
    position = 0
    while token := _SHELL_TOKEN.match(script, position):
        position = token.end()
        if token["separator"]:
            yield command
            command = []
        elif token["word"] == "case" and not command:
            return  # its patterns stand where commands would
        elif token["word"]:
            command.append(token)
    yield command
