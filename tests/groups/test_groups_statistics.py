"""Seeded, simulated histories, through the real store."""

import random
from itertools import product

import pytest
from scipy import stats

from crashsite.analysis.exact import fisher, rate
from crashsite.diagnose import diagnose
from crashsite.model import Environment, Evidence, Job, PythonFrame, Reading
from crashsite.store import open_store
from crashsite.sweep.traits import traits

CRASHES = [
    diagnose(Evidence(signal="SIGSEGV", python_stack=[PythonFrame("a.py", 1, name)]))
    for name in "abc"
]
MATRIX = [
    f"test ({', '.join(values)})"
    for values in product(("ubuntu", "windows"), ("3.12", "3.13", "3.14t"), ("t4", "a100"))
]


def simulate(chance, seed=0, runs=40, names=MATRIX, kinds=1, environment=lambda *_: None):
    """`chance(name, run)` is that of a crash; `environment(run, crashed)` is what the log lists."""
    rng, readings = random.Random(seed), []
    for run, name in product(range(runs), names):
        job = Job(key=f"{run} {name}", name=name, commit=f"commit{run}", branch="main")
        job.on_branch, job.created, job.runner = True, run + 1, f"box-{rng.randrange(5)}"
        crashes = [crash for crash in CRASHES[:kinds] if rng.random() < chance(name, run)]
        found, purpose = traits(job, environment(run, bool(crashes)), is_file=False)
        readings.append(Reading(job=job, crashes=crashes, traits=found, purpose=purpose))
    with open_store(create=True) as store, pytest.raises(KeyError), store.transaction():
        store.add(readings)
        groups = store.overview().groups
        raise KeyError  # Leaves the store empty for the next history.
    return groups


def named(group):
    return [(factor.name, factor.value) for factor in group.factors]


def test_chance_alone_seldom_gives_a_factor_or_a_regression():
    histories = [
        simulate(lambda *_, p=p: p, seed, 15, kinds=3)
        for seed, p in enumerate((0.02, 0.1, 0.3) * 40)
    ]
    assert sum(any(group.factors for group in groups) for groups in histories) <= 0.05 * 120
    assert sum(bool(group.first_bad) for groups in histories for group in groups) <= 0.03 * 360


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["windows"], [("os", "windows")]),
        (["3.14t"], [("python", "3.14t"), ("free-threaded", "yes")]),
        (["windows", "a100"], [("os + gpu", "windows + a100")]),
        ([MATRIX[0]], [("job", MATRIX[0])]),
    ],
)
def test_the_real_factor_is_named_and_nothing_else(words, expected):
    def chance(name, _):
        return 0.4 if all(word in name for word in words) else 0.005

    assert sum(named(simulate(chance, seed)[0]) == expected for seed in range(10)) >= 9


def test_two_separate_causes():
    names = [f"test ({n}, {flavour})" for n in "abcdef" for flavour in ("x", "y")]
    (group,) = simulate(lambda name, _: 0.4 * (name[6] in "ab"), names=names)
    assert sorted(named(group)) == [("matrix", "a"), ("matrix", "b")]
    assert not group.factors[0].confounded_with


def test_factors_that_go_together_and_the_run_that_separates_them():
    names = [name for name in MATRIX if ("windows" in name) == ("a100" in name)]
    (group,) = simulate(lambda name, _: 0.3 * ("a100" in name), names=names)
    first = group.factors[0]
    assert named(group) == [("os", "windows"), ("gpu", "a100")]
    assert first.confounded_with == ["gpu a100"]
    assert first.separate_by == "a job with os windows but without gpu a100"
    assert first.bound_without == pytest.approx(stats.beta.ppf(0.95, 1, 120))


def test_a_version_that_came_with_a_regression_is_not_told_from_its_commits():
    def environment(run, _):
        return Environment(packages={"torch": "2.9" if run >= 20 else "2.8"})

    (group,) = simulate(lambda _, run: 0.5 * (run >= 20), environment=environment)
    assert (group.last_good.commit, group.first_bad.commit) == ("commit19", "commit20")
    assert named(group) == [("package torch", "2.9")]
    assert group.factors[0].confounded_with == ["the commits since commit20"]


def test_what_only_crashed_jobs_print_is_no_factor():
    listed = Environment(packages={"torch": "2.9"}, cpu="Xeon", python="3.12.1")
    names = ["test (a)", "test (b)"]
    (group,) = simulate(lambda *_: 0.3, names=names, environment=lambda _, c: listed if c else None)
    assert group.factors == []


def test_the_exact_tests_agree_with_scipy():
    rng = random.Random(1)
    for _ in range(150):
        total = rng.choice((5, 50, 1000, 100_000))
        bad, jobs = rng.randint(0, total), rng.randint(1, total)
        near = round(bad * jobs / total + rng.uniform(-1, 2) * jobs**0.5)
        crashed = max(0, jobs + bad - total, min(near, bad, jobs))
        expected = stats.hypergeom.sf(crashed - 1, total, bad, jobs)
        assert fisher(crashed, jobs, bad, total) == pytest.approx(expected, rel=1e-6)
        found, interval = rate(crashed, jobs), stats.binomtest(crashed, jobs).proportion_ci()
        assert (found.low, found.high) == pytest.approx(tuple(interval), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "labels", "expected"),
    [
        (
            "Test win-64 / Python 3.14, CUDA 13.2.1 (wheels), GPU h100 (x2) (MCDM)",
            ["windows-amd64-gpu-h100-earliest-2"],
            "os=windows python=3.14 cuda=13.2.1 gpu=h100 matrix=MCDM label=earliest arch=x86_64",
        ),
        ("Test linux-64 / py3.14t, 12.9.1, local, t4", [], "python=3.14t gpu=t4 matrix=12.9.1"),
        ("test: [3.9, macos-14]", [], "python=3.9 os=macos matrix=macos-14"),
        ("wheels-cp313t-cu128-debug", [], "python=3.13t cuda=12.8 matrix=debug"),
    ],
)
def test_traits_in_job_names(name, labels, expected):
    found, _ = traits(Job(key="", name=name, labels=labels), None, is_file=False)
    assert set(expected.split()) <= {f"{topic.split()[-1]}={value}" for topic, value in found}
