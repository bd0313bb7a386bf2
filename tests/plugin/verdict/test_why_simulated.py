"""Properties of the verdict on simulated parallel jobs. `scripts/accuracy simulate` runs more."""

import random

import pytest
from bench.accuracy.score import COST_TOLERANCE, Outcome

from support.synthetic import parallel_trace
from support.synthetic.parallel import Fault, Job, Simulator
from support.synthetic.parallel_cases import FAULTY, HEALTHY, MS, case
from support.synthetic.parallel_graph import BACKWARD, FORWARD, Graph, Layout
from support.synthetic.parallel_noise import Noise
from support.synthetic.traces import why

SEEDS = range(4)
MOST_RANKS = 16


def simulated(name, seed):
    return case(seed, [name], strength=0.6, most_ranks=MOST_RANKS)


def verdict_on(rig, pb, run, **how):
    return why(rig, *parallel_trace.write(pb.trace, run, rig.path(), **how))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_named_with_its_cost_and_no_rank_that_only_waited_is(rig, pb, name, seed):
    drawn = simulated(name, seed)
    outcome = Outcome(drawn.truth(), verdict_on(rig, pb, drawn.run))
    assert outcome.truth["standing"] == "faulty"
    assert outcome.is_right and outcome.names_all, str(outcome)
    assert not outcome.innocents, str(outcome)
    if len(drawn.faults) == 1:  # of two, each hides some of the other's cost
        assert outcome.cost_ratio == pytest.approx(1, abs=COST_TOLERANCE), str(outcome)
    if name == "periodic":
        assert outcome.findings[0]["periodSteps"] == drawn.faults[0].period


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", HEALTHY)
def test_noise_pauses_and_stalls_off_the_critical_path_are_healthy(rig, pb, name, seed):
    drawn = simulated(name, seed)
    outcome = Outcome(drawn.truth(), verdict_on(rig, pb, drawn.run))
    assert outcome.truth["standing"] == "healthy"
    assert outcome.is_called_healthy, str(outcome)


@pytest.mark.parametrize(
    ("names", "seed", "causes"),
    [
        pytest.param(HEALTHY, 31564, [], id="three bursts of its own threads"),
        pytest.param(FAULTY, 20005, ["gc", "page-faults"], id="a stall beside open collectives"),
        pytest.param(FAULTY, 40195, ["cpu-throttled", "gil"], id="most of a role from step 0"),
        pytest.param(FAULTY, 20127, ["slow-communication"], id="messages queue up on a link"),
    ],
)
def test_rare_jobs(rig, pb, names, seed, causes):
    findings = verdict_on(rig, pb, case(seed, names).run)["findings"]
    assert sorted(finding["cause"] for finding in findings) == causes


@pytest.mark.parametrize("name", FAULTY + HEALTHY)
def test_clocks_rank_numbers_and_a_file_for_each_host_change_nothing(rig, pb, name):
    run = simulated(name, len(SEEDS)).run
    ranks = range(run.job.layout.world)
    rng = random.Random(name)

    def answer(numbering=ranks, **how):
        verdict = verdict_on(rig, pb, run, numbering=numbering, **how)
        costs = {
            (f["cause"], frozenset(map(numbering.index, f["ranks"])), *f["steps"]): f["costNs"]
            for f in verdict["findings"]
        }
        return verdict["verdict"], costs

    verdict, costs = answer()
    same = verdict, pytest.approx(costs, rel=0.01)
    assert answer(by_host=True) == same
    assert answer(skews_ns=[rng.randrange(-3600_000 * MS, 3600_000 * MS) for _ in ranks]) == same
    assert answer(numbering=rng.sample(ranks, len(ranks))) == same


def exact_simulator(layout):
    """With no noise, no transfers, and no time for the rest of a step but its passes."""
    ones, zeros = [1] * 13, [0] * 13
    graph = Graph(layout)
    passes = {ended for program in graph.programs for _, ended in program.work[:-1]}
    graph.shares = [share * (event in passes) for event, share in enumerate(graph.shares)]
    noise = Noise(1, ones, 0, 0, 0, 1, zeros, ones)
    return Simulator(Job(layout, 10, 1000 * MS, noise, warm_up=0), graph)


@pytest.mark.parametrize(
    ("schedule", "eager", "bubble"),
    [
        ("gpipe", True, 3 / 8),
        ("1f1b", True, 3 / 8),
        ("1f1b", False, 3 / 8),
        ("interleaved", True, 3 / 16),
    ],
)
def test_the_simulators_pipelines_have_the_known_bubbles(schedule, eager, bubble):
    layout = Layout(2, 2, 4, micro_batches=8, schedule=schedule, eager_sends=eager)
    step_ns = exact_simulator(layout).run().elapsed_ns() / 10
    assert step_ns == pytest.approx((FORWARD + BACKWARD) * (1 + bubble) * 1000 * MS, rel=1e-6)


def test_in_the_simulator_all_replicas_wait_for_the_slowest():
    simulator = exact_simulator(Layout(replicas=4))
    faults = [Fault("gc", (1,), 0.2, onset=5), Fault("io-wait", (2,), 0.1)]
    lost_ns = simulator.run(faults).elapsed_ns() - simulator.run().elapsed_ns()
    assert lost_ns == pytest.approx((5 * 100 + 5 * 200) * MS, rel=1e-6)
