"""Seeded histories: a user, a workload and a cluster that all do awkward things at awkward times."""

from collections.abc import Callable, Sequence
from random import Random
from typing import TypeVar

from dask_autoscaler.observed import Protections
from dask_autoscaler.settings import DrainSettings, SizingPolicy
from dask_autoscaler.simulation.kubernetes import SimPodSpec
from dask_autoscaler.simulation.tasks import SimShuffle, SimTask, SimWorker
from dask_autoscaler.simulation.world import START
from harness.simulation.conditions import Conditions
from harness.simulation.dask import WORKER_TTL
from harness.simulation.records import Ending
from harness.simulation.world import FaultyWorkerGroup, FaultyWorld
from tests.simulation.judge import Breach, Judge

T = TypeVar("T")

# Long enough, once the user has stopped, for every task to have ended and every drain to have met its deadline.
_SETTLING_TIME = 7200.0


class SeededHistory:
    """The same seed gives the same history. `setup` and `steps` say what was done, for reading a failure."""

    # The values of `drainTimeout` to choose from. None leaves it unset.
    _drain_timeouts: Sequence[int | None] = (15, 40, None)

    def __init__(self, seed: int) -> None:
        chance = self._chance = Random(seed)
        conditions = Conditions(
            startup_spread=0.3,
            heartbeat_interval=chance.choice([0.5, 2]),
            has_hook=chance.random() < 0.8,
            rpc=chance.random() < 0.9,
            clock_skew=chance.choice([0, 0, 25, -25]),
            watch_lag=chance.choice([0, 1]),
            queue_delay=chance.choice([0, 0, 2]),
            write_delay=chance.choice([0, 0, 8]),
            write_failures=chance.choice([0, 0, 0.4]),
        )
        self.world, self._seed = FaultyWorld(conditions, seed), seed
        theme, self._opening = list(THEMES.items())[seed % len(THEMES)]
        self.setup = [f"theme: {theme}", repr(conditions)]
        for name in ("default", "extra")[: chance.choice([1, 1, 2])]:
            self._add_group(name)
        self.judge = Judge(self.world)
        self.steps: list[tuple[float, str]] = []
        self.active_seconds = 0.0
        self._held: list[SimTask] = []

    def play(self, steps: int = 8) -> list[Breach]:
        timeline, chance = self.world.timeline, self._chance
        timeline.run(2 * max(group.fleet.spec.startup for group in self.world.groups))
        weights = _WEIGHTS | {step: _WEIGHTS.get(step, 0) + 2 for step in self._opening}
        for step in (*self._opening, *chance.choices(list(weights), list(weights.values()), k=steps)):
            self.steps.append((timeline.now, step(self)))
            self._review_requests()
            timeline.run(chance.choice([0.1, 1, 4, 12, 35]) * chance.random())
            self._review_requests()
        timeline.run(chance.choice([0, 30, 100]))
        self.steps.append((timeline.now, self.release()))
        self.active_seconds = timeline.now - START
        timeline.run(_SETTLING_TIME)
        return self.judge.verdict()

    def _add_group(self, name: str) -> None:
        chance = self._chance
        timeout = chance.choice(self._drain_timeouts)
        policy = DrainSettings(drain_timeout=timeout).drain_policy()
        spec = SimPodSpec(
            startup=chance.choice([3, 20, 60]),
            threads=chance.choice([1, 2]),
            memory=chance.choice([10**9, 10**9, 2 * 10**9]),
            grace_period=round(policy.timeout) + 30,
            named=chance.random() < 0.5,
        )
        group = self.world.add_group(name, spec)
        group.drain = policy
        rollout = group.fleet.max_surge, group.fleet.max_unavailable = chance.choice([(1, 0), (2, 0), (0, 1), (1, 1)])
        group.fleet.set_replicas(chance.randint(1, 4) if group.fleet.is_default else chance.randint(0, 2))
        preemptible = group.fleet.preemptible = chance.random() < 0.5
        backups = preemptible or self._seed // len(THEMES) % 2 == 0  # in every history, they would hide a broken drain
        group.protections = Protections(backups=backups)
        settings = f"{timeout=}, {preemptible=}, {backups=}, surge and unavailable {rollout}"
        self.setup.append(f"{name}: {group.fleet.replicas} of {spec}, {settings}")

    def _review_requests(self) -> None:
        for requests in self.judge.requests.values():
            requests.review()

    def _some_group(self) -> FaultyWorkerGroup:
        return self._chance.choice(self.world.groups)

    def _some_of(self, things: Sequence[T], most: int = 1) -> list[T]:
        return self._chance.sample(things, min(len(things), most))

    def _some_workers(self, most: int = 1) -> list[SimWorker]:
        return self._some_of(list(self.world.dask.workers.values()), most)

    def _workers_to_scatter_to(self) -> list[SimWorker]:
        dask = self.world.dask
        running = (each for each in dask.workers.values() if not (each.cordoned or dask.is_paused(each)))
        return [worker for worker in running if not dask.is_hung(worker) and self._chance.random() < 0.7]

    def submit(self) -> str:
        seconds, number = self._chance.choice([(0.5, 12), (3, 6), (20, 3), (50, 1), (90, 4)])
        nbytes, kept = self._chance.choice([100, 20_000_000]), self._chance.random() < 0.5
        tasks = [SimTask(f"nap{seconds}", seconds, nbytes, wanted=kept) for _ in range(number)]
        self._held += tasks
        self.world.dask.submit(tasks)
        return f"submit {number} tasks of {seconds}s and {nbytes} bytes, {'kept' if kept else 'not kept'}"

    def shuffle(self) -> str:
        """A slow transfer keeps the other participants idle, and so tempts the autoscaler to remove them."""
        shuffle, slowest, kept = SimShuffle(), self._chance.choice([1, 10, 50]), self._chance.random() < 0.5
        transfers = [SimTask("transfer", seconds, transfers_for=shuffle) for seconds in (slowest, 1, 1, 1)]
        barrier = SimTask("shuffle-barrier", 0.05, dependencies=transfers)
        shuffle.outputs = [SimTask("unpack", 1, 5_000_000, [barrier], wanted=kept) for _ in range(6)]
        self._held += shuffle.outputs
        self.world.dask.submit([*transfers, barrier, *shuffle.outputs])
        return f"submit a shuffle whose slowest transfer takes {slowest}s, {'kept' if kept else 'not kept'}"

    def scatter(self) -> str:
        nbytes = self._chance.choice([1000, 30_000_000, 400_000_000, 800_000_000])
        workers = self._workers_to_scatter_to()
        self._held += [self.world.dask.scatter(worker, nbytes // 4) for worker in workers for _ in range(4)]
        return f"scatter {nbytes} bytes to each of {_addresses(workers)}"

    def fill_workers(self) -> str:
        workers = list(self.world.dask.workers.values())
        self._held += [self.world.dask.scatter(worker, worker.memory // 8) for worker in workers for _ in range(5)]
        return "scatter to every worker five eighths of its memory"

    def broadcast(self) -> str:
        nbytes = self._chance.choice([1000, 400_000_000])
        if workers := self._workers_to_scatter_to():
            self._held.append(self.world.dask.broadcast(workers, nbytes))
        return f"broadcast {nbytes} bytes to {_addresses(workers)}"

    def release(self) -> str:
        self.world.dask.release(self._held)
        return "release everything"

    def scale(self) -> str:
        return self._set_replicas(self._some_group(), self._chance.randint(0, 5))

    def scale_down(self) -> str:
        group = self._some_group()
        return self._set_replicas(group, group.fleet.replicas // 2)

    def _set_replicas(self, group: FaultyWorkerGroup, replicas: int) -> str:
        self.judge.requests[group.fleet].note_count(replicas)
        group.fleet.set_replicas(replicas)
        return f"scale {group.name} to {replicas}"

    def autoscale(self) -> str:
        group, delay = self._some_group(), self._chance.choice([0, 2, None])
        minimum, maximum = self._chance.choice([(0, 5), (0, 5), (1, 5), (0, 2)])
        self.judge.requests[group.fleet].note_maximum(maximum)
        group.autoscale(SizingPolicy(minimum, maximum, scale_down_delay=delay, data_scale_down_delay=delay or 0))
        return f"autoscale {group.name} from {minimum} to {maximum} with delay {delay}"

    def stop_autoscaling(self) -> str:
        group = self._some_group()
        self.judge.requests[group.fleet].note_count(group.fleet.replicas)
        group.autoscale(None)
        return f"delete the autoscaler of {group.name}"

    def edit(self) -> str:
        group, revision = self._some_group(), self._chance.randint(0, 2)
        group.fleet.set_revision(revision)
        return f"edit the spec of {group.name} to revision {revision}"

    def evict(self) -> str:
        kubernetes = self.world.kubernetes
        pods = self._some_of(kubernetes.pods, self._chance.choice([1, 1, 2, 9]))
        for pod in pods:
            kubernetes.evict(pod, stuck=pod.deployment.fleet.spec.named and self._chance.random() < 0.3)
        return f"evict {[pod.ip for pod in pods]}"

    def preempt(self) -> str:
        kubernetes, notice = self.world.kubernetes, self._chance.choice([0, 15, 120])
        pods = self._some_of(kubernetes.pods, self._chance.choice([1, 1, 2]))
        for pod in pods:
            kubernetes.preempt(pod, notice)
        return f"preempt {[pod.ip for pod in pods]} with {notice}s of notice"

    def wait(self) -> str:
        self.world.timeline.run(20)
        return "wait"

    def crash_worker(self) -> str:
        for worker in (workers := self._some_workers()):
            self.world.dask.remove(worker, Ending.CRASHED)
        return f"crash {_addresses(workers)}"

    def hang_worker(self) -> str:
        return self._hang(self._some_workers())

    def hang_emptiest_worker(self) -> str:
        """Dask would choose it to take results."""
        return self._hang(sorted(self.world.dask.workers.values(), key=lambda worker: worker.held_bytes)[:1])

    def _hang(self, workers: Sequence[SimWorker]) -> str:
        seconds = self._chance.choice([25, 90, WORKER_TTL])
        for worker in workers:
            self.world.dask.hang(worker, seconds)
        return f"hang {_addresses(workers)} for {seconds}s"

    def pause_workers(self) -> str:
        return self._pause(self._some_workers(self._chance.choice([1, 2])), self._chance.choice([5, 60, 200]))

    def pause_every_worker(self) -> str:
        return self._pause(list(self.world.dask.workers.values()), 200)

    def _pause(self, workers: Sequence[SimWorker], seconds: float) -> str:
        for worker in workers:
            self.world.dask.pause(worker, seconds)
        return f"pause {_addresses(workers)} for {seconds}s"

    def stop_container(self) -> str:
        for pod in (pods := self._some_of(self.world.kubernetes.pods)):
            self.world.kubernetes.stop_container(pod)
        return f"the kubelet stops {[pod.ip for pod in pods]}"

    def kill_operator(self) -> str:
        self.world.kill_operator(down_for := self._chance.choice([1, 15]))
        return f"kill the operator for {down_for}s"

    def cut_off_scheduler(self) -> str:
        self.world.scheduler.cut_off(seconds := self._chance.choice([5, 45]))
        return f"cut the scheduler off for {seconds}s"


_Step = Callable[[SeededHistory], str]
_WEIGHTS: dict[_Step, float] = {
    SeededHistory.submit: 4,
    SeededHistory.shuffle: 1.5,
    SeededHistory.scatter: 3,
    SeededHistory.broadcast: 0.5,
    SeededHistory.release: 0.7,
    SeededHistory.scale: 4,
    SeededHistory.autoscale: 3,
    SeededHistory.stop_autoscaling: 1,
    SeededHistory.edit: 1,
    SeededHistory.evict: 2,
    SeededHistory.preempt: 1,
    SeededHistory.crash_worker: 0.5,
    SeededHistory.hang_worker: 0.7,
    SeededHistory.pause_workers: 1,
    SeededHistory.pause_every_worker: 0.3,
    SeededHistory.stop_container: 0.5,
    SeededHistory.kill_operator: 1,
    SeededHistory.cut_off_scheduler: 0.5,
}
# Each seed has a theme: the steps that its history opens with, and which come more often after that. A fault that takes
# three particular steps in a row would otherwise show only once in thousands of seeds.
THEMES: dict[str, Sequence[_Step]] = {
    "anything": (),
    "full workers": (SeededHistory.fill_workers, SeededHistory.scale_down),
    "paused workers": (SeededHistory.scatter, SeededHistory.pause_every_worker, SeededHistory.scale_down),
    "hung workers": (SeededHistory.scatter, SeededHistory.hang_emptiest_worker, SeededHistory.evict),
    "shuffles": (SeededHistory.shuffle, SeededHistory.scale_down),
    "outages": (SeededHistory.scatter, SeededHistory.cut_off_scheduler, SeededHistory.scale_down),
    "preemptions": (SeededHistory.scatter, SeededHistory.submit, SeededHistory.wait, SeededHistory.preempt),
    "rollouts": (SeededHistory.submit, SeededHistory.edit),
}


class LeakingHistory(SeededHistory):
    """The same history, in which workers also begin to leak at any time."""

    def play(self, steps: int = 8) -> list[Breach]:
        for group in self.world.groups:
            group.fleet.paused_timeout = self._chance.choice([5, 20, 300])
        begins = 2 * max(group.fleet.spec.startup for group in self.world.groups)
        for _ in range(3):
            self.world.timeline.after(begins + 60 * self._chance.random(), self._leak)
        return super().play(steps)

    def _leak(self) -> None:
        for worker in self._some_workers(2):
            self.world.dask.leak(worker)
            self.steps.append((self.world.timeline.now, f"{worker.address} leaks"))


class RolloutHistory(SeededHistory):
    """The same history with `drainTimeout` unset, tasks that outlast a scale-down's deadline, and edits at any time."""

    _drain_timeouts = (None,)

    def play(self, steps: int = 8) -> list[Breach]:
        timeline, begins = self.world.timeline, 2 * max(group.fleet.spec.startup for group in self.world.groups)
        timeline.after(begins, self._submit_long_tasks)
        for _ in range(3):
            timeline.after(begins + 90 * self._chance.random(), self._edit)
        return super().play(steps)

    def _submit_long_tasks(self) -> None:
        number = self._chance.choice([1, 3])
        self.world.dask.submit([SimTask("nap700", 700) for _ in range(number)])
        self.steps.append((self.world.timeline.now, f"submit {number} tasks of 700s"))

    def _edit(self) -> None:
        self.steps.append((self.world.timeline.now, self.edit()))
        self._review_requests()


def seeds_with_theme(theme: str, count: int) -> range:
    return range(list(THEMES).index(theme), count * len(THEMES), len(THEMES))


def _addresses(workers: Sequence[SimWorker]) -> list[str]:
    return [worker.address for worker in workers]
