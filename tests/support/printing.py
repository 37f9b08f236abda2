"""What the autoscaler has a client in this process print."""

from harness.waiting import until


def printed(capfd, words, lines):
    def has_it():
        lines.extend(each for each in capfd.readouterr().err.splitlines() if each.startswith("dask-autoscaler:"))
        return any(words in line for line in lines)

    until(f"a line with {words!r}", has_it)
