"""Seeded histories: a user, a workload and a cluster that all do awkward things at awkward times."""

from random import Random

from dask_autoscaler.model.policy import DrainPolicy, SizingPolicy
from dask_autoscaler.simulation.conditions import Conditions
from dask_autoscaler.simulation.dask import WORKER_TTL
from dask_autoscaler.simulation.judge import Judge
from dask_autoscaler.simulation.tasks import SimTask
from dask_autoscaler.simulation.world import START, World

# Long enough, once the user has stopped, for every rollout and scale-down to have run into its deadline.
_SETTLING_TIME = 3600.0


class SeededHistory:
    """The same seed gives the same history. `log` says what was done to the cluster, for reading a failure."""

    def __init__(self, seed: int) -> None:
        chance = self._chance = Random(seed)
        timeout = chance.choice([15, 40, 600])
        surge, unavailable = chance.choice([(1, 0), (2, 0), (0, 1), (1, 1)])
        conditions = Conditions(
            startup=chance.choice([3, 20, 60]),
            startup_spread=0.3,
            threads=chance.choice([1, 2]),
            heartbeat_interval=chance.choice([0.5, 2]),
            hands_over=chance.random() < 0.7,
            grace_period=timeout + 30,
            named=chance.random() < 0.5,
            rpc=chance.random() < 0.9,
            clock_skew=chance.choice([0, 0, 25, -25]),
            max_surge=surge,
            max_unavailable=unavailable,
            watch_lag=chance.choice([0, 1]),
            queue_delay=chance.choice([0, 0, 2]),
            write_delay=chance.choice([0, 0, 8]),
            write_failures=chance.choice([0, 0, 0.4]),
        )
        self.world = World(conditions, seed, DrainPolicy(timeout))
        self.judge = Judge(self.world)
        self.log: list[str] = [repr(conditions), f"drainTimeout {timeout}"]
        self.active_seconds = 0.0
        self._held: list[SimTask] = []

    def play(self, steps: int = 10) -> list[str]:
        """Returns the promises that were broken."""
        world, chance = self.world, self._chance
        weights = {
            self._submit: 4,
            self._scatter: 3,
            self._release: 1,
            self._scale: 4,
            self._autoscale: 3,
            self._stop_autoscaling: 1,
            self._edit: 1,
            self._evict: 2,
            self._crash_worker: 0.5,
            self._hang_worker: 0.7,
            self._stop_container: 0.5,
            self._kill_operator: 1,
            self._cut_off_scheduler: 0.5,
        }
        world.kubernetes.set_replicas(chance.randint(1, 4))
        world.timeline.run(2 * world.conditions.startup)
        for step in chance.choices(list(weights), list(weights.values()), k=steps):
            self.log.append(f"{world.timeline.now - START:.2f}: {step()}")
            self.judge.review_requests()
            world.timeline.run(chance.choice([0.1, 1, 4, 12, 35]) * chance.random())
            self.judge.review_requests()
        world.timeline.run(chance.choice([0, 30, 100]))
        self._release()
        self.active_seconds = world.timeline.now - START
        world.timeline.run(_SETTLING_TIME)
        return self.judge.verdict()

    def _submit(self) -> str:
        seconds, number = self._chance.choice([(0.5, 12), (3, 6), (20, 3), (50, 1)])
        nbytes, kept = self._chance.choice([100, 20_000_000]), self._chance.random() < 0.5
        tasks = [SimTask(f"nap{seconds}", seconds, nbytes, wanted=kept) for _ in range(number)]
        self._held += tasks
        self.world.dask.submit(tasks)
        return f"submit {number} tasks of {seconds}s and {nbytes} bytes, {'kept' if kept else 'not kept'}"

    def _scatter(self) -> str:
        dask, nbytes = self.world.dask, self._chance.choice([1000, 30_000_000, 400_000_000, 800_000_000])
        workers = [worker for worker in dask.workers.values() if not (worker.cordoned or worker.hung)]
        workers = [worker for worker in workers if self._chance.random() < 0.7]
        self._held += [dask.scatter(worker, nbytes // 2) for worker in workers for _ in range(2)]
        return f"scatter {nbytes} bytes to {[worker.address for worker in workers]}"

    def _release(self) -> str:
        self.world.dask.release(self._held)
        return "release everything"

    def _scale(self) -> str:
        self.judge.note_count(replicas := self._chance.randint(0, 5))
        self.world.kubernetes.set_replicas(replicas)
        return f"scale to {replicas}"

    def _autoscale(self) -> str:
        minimum, maximum = self._chance.choice([(0, 5), (0, 5), (1, 5), (0, 2)])
        delay = self._chance.choice([0, 2, None])
        self.judge.note_maximum(maximum)
        self.world.autoscale(SizingPolicy(minimum, maximum, scale_down_delay=delay, data_scale_down_delay=delay or 0))
        return f"autoscale from {minimum} to {maximum} with delay {delay}"

    def _stop_autoscaling(self) -> str:
        self.judge.note_count(self.world.kubernetes.replicas)
        self.world.autoscale(None)
        return "delete the autoscaler"

    def _edit(self) -> str:
        self.world.kubernetes.set_revision(revision := self._chance.randint(0, 2))
        return f"edit the spec to revision {revision}"

    def _evict(self) -> str:
        pods = self.world.kubernetes.pods
        chosen = self._chance.sample(pods, min(len(pods), self._chance.choice([1, 1, 2, 9])))
        for pod in chosen:
            self.world.kubernetes.evict(pod, stuck=self.world.conditions.named and self._chance.random() < 0.3)
        return f"evict {[pod.ip for pod in chosen]}"

    def _crash_worker(self) -> str:
        workers = list(self.world.dask.workers.values())
        chosen = self._chance.sample(workers, min(len(workers), 1))
        for worker in chosen:
            self.world.dask.remove(worker, "crashed")
        return f"crash {[worker.address for worker in chosen]}"

    def _hang_worker(self) -> str:
        workers, seconds = list(self.world.dask.workers.values()), self._chance.choice([25, 90, WORKER_TTL])
        chosen = self._chance.sample(workers, min(len(workers), 1))
        for worker in chosen:
            self.world.dask.hang(worker, seconds)
        return f"hang {[worker.address for worker in chosen]} for {seconds}s"

    def _stop_container(self) -> str:
        pods = self.world.kubernetes.pods
        chosen = self._chance.sample(pods, min(len(pods), 1))
        for pod in chosen:
            self.world.kubernetes.stop_container(pod)
        return f"the kubelet stops {[pod.ip for pod in chosen]}"

    def _kill_operator(self) -> str:
        self.world.kill_operator(down_for := self._chance.choice([1, 15]))
        return f"kill the operator for {down_for}s"

    def _cut_off_scheduler(self) -> str:
        self.world.scheduler.cut_off(seconds := self._chance.choice([5, 45]))
        return f"cut the scheduler off for {seconds}s"
