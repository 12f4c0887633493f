"""`reconcile` under any order of events, on caches that lag and in passes that are cut short."""

from dataclasses import replace
from datetime import timedelta

from hypothesis import given, settings
from hypothesis import strategies as st

from shunter.api.names import STEP_LABEL
from shunter.lifecycle.actions import Create, Delete
from tests.sdk.lifecycle.world import World
from tests.support.builders import chain, runtime, step, train_job

NEEDS = {
    "dataset-initializer": set(),
    "model-initializer": set(),
    "node": {"dataset-initializer", "model-initializer"},
    "exporter": {"node"},
}
BUDGET = 2
EVENTS = [*["succeed"] * 8, *["stop"] * 3, "crash", "evict", "vanish", "lose", "toggle", "wait"]
EVENTS += ["delete a Job"]


class Trial:
    """Status writes are guarded by version and deletions by UID, as the operator's are."""

    def __init__(self, random, has_policy):
        policy = {"failurePolicy": {"maxRestarts": BUDGET}} if has_policy else {}
        budget = {"shunter/max-restarts": str(BUDGET)}
        job = train_job(annotations=budget, trainer={"numNodes": 2})
        self.world = World(job, runtime(*chain(), step("exporter", after=["node"]), **policy))
        self.random, self.views = random, [self.world.view()]
        self.seen = dict.fromkeys(["body", "jobs", "pods", "rest"], 0)
        self.complete, self.recorded = set(), set()

    def happen(self):
        world, event = self.world, self.random.choice(EVENTS)
        leaving = [p for p in world.pods.values() if "deletionTimestamp" in p["metadata"]]
        live = [p for p in world.pods.values() if p["status"]["phase"] == "Running"]
        live = [pod for pod in live if pod not in leaving]
        fates = {
            "succeed": lambda pod: world.end(pod, 0),
            "crash": lambda pod: world.end(pod, message=self.random.choice("abc")),
            "evict": world.evict,
            "vanish": world.remove,
            "lose": lambda pod: world.lose_node(pod).terminate(pod),
        }
        if event in fates and live:
            fates[event](self.random.choice(live))
        elif event == "toggle" or (event == "succeed" and world.job["spec"].get("suspend")):
            world.edit(suspend=not world.job["spec"].get("suspend"))
        elif event == "delete a Job" and world.jobs:
            job = self.random.choice(list(world.jobs.values()))
            world.act(Delete("Job", job.name, job.uid))
        elif event == "wait":
            world.now += timedelta(seconds=self.random.choice([1, 20, 400]))
        elif leaving:
            world.remove(self.random.choice(leaving))
        world.follow_pods()
        self.complete |= {job.step for job in world.jobs.values() if job.complete}
        self.views.append(world.view())

    def lagging_view(self):
        """Each kind has a watch of its own, which may fall behind but never goes back."""
        latest = len(self.views) - 1
        for kind, seen in self.seen.items():
            self.seen[kind] = self.random.choice([seen, self.random.randint(seen, latest), latest])
        body, jobs, pods, rest = (self.views[seen] for seen in self.seen.values())
        mixed = replace(rest[1], status=body[1].status, jobs=jobs[1].jobs, pods=pods[1].pods)
        return body[0], mixed

    def operate(self, view, may_crash):
        world, (body, observed) = self.world, view
        decision, before = world.decide(view), world.status
        if decision.status != observed.status:
            if body != world.view()[0]:
                return
            world.status = decision.status
        actions = list(decision.actions)
        if may_crash and actions and self.random.random() < 0.2:
            del actions[self.random.randrange(len(actions)) :]
        for action in actions:
            if not world.act(action):
                break
            if isinstance(action, Create) and action.manifest["kind"] == "Job":
                self.check_start(action.manifest["metadata"]["labels"][STEP_LABEL], before)
        self.check_status(before, world.status)
        self.views.append(world.view())
        if world.status != before:  # the answer to a write goes into the cache
            self.seen["body"] = len(self.views) - 1

    def check_start(self, name, before):
        assert NEEDS[name] <= self.complete
        assert f"job-{name}-0" not in self.recorded
        assert not before.ending

    def check_status(self, before, after):
        assert not before.ending or after == before
        assert (after.restarts or 0) - (before.restarts or 0) in (0, 1)
        assert (after.counted_restarts or 0) <= min(BUDGET, after.restarts or 0)
        assert after.phase != "Complete" or self.complete == set(NEEDS)
        assert self.recorded <= set(after.finished_jobs or [])
        self.recorded = set(after.finished_jobs or [])


def tried(random, has_policy, rounds):
    trial = Trial(random, has_policy)
    for _ in range(rounds):
        trial.happen()
        trial.operate(trial.lagging_view(), may_crash=True)
        yield trial


@settings(max_examples=30)
@given(st.randoms(use_true_random=True), st.booleans())
def test_steps_start_in_order_and_once_and_every_job_comes_to_a_final_end(random, has_policy):
    *_, trial = tried(random, has_policy, rounds=40)
    world = trial.world.edit(suspend=False)
    for _ in range(30):
        for pod in list(world.pods.values()):
            if "deletionTimestamp" in pod["metadata"]:
                world.remove(pod)
            elif pod["status"]["phase"] == "Running":
                world.end(pod, 0)
        world.follow_pods()
        trial.complete |= {job.step for job in world.jobs.values() if job.complete}
        world.now += timedelta(seconds=100)
        trial.operate(world.view(), may_crash=False)
        if world.status.ending:
            break
    assert world.status.ending
    for _ in range(5):
        trial.happen()
        trial.operate(trial.lagging_view(), may_crash=True)


@settings(max_examples=15)
@given(st.randoms(use_true_random=True), st.booleans())
def test_deciding_twice_does_nothing_new(random, has_policy):
    for trial in tried(random, has_policy, rounds=25):
        body, observed = view = trial.lagging_view()
        first = trial.world.decide(view)
        stored = body | {"status": first.status.manifest()}
        second = trial.world.decide((stored, replace(observed, status=first.status)))
        if (first.status.restarts or 0) == (observed.status.restarts or 0):
            assert second.status == first.status
            assert second.actions == first.actions
        else:  # a restart is recorded first and carried out next, but counted once
            assert second.status.restarts == first.status.restarts
            assert second.status.counted_restarts == first.status.counted_restarts
