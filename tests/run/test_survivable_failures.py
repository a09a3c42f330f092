"""Failures that kill no process: sticky GPU errors, hidden exceptions; and what decides a crash."""

import pytest

WORKERS = pytest.mark.parametrize("workers", [(), ("-p", "xdist", "-n1")], ids=["alone", "xdist"])

# As with a real driver, each call after the first fault fails alike.
GPU = """
    import os
    broken = os.environ.get("BROKEN")
    def launch(fault=None):
        global broken
        broken = broken or fault
        if broken: raise RuntimeError(broken)
"""


@WORKERS
@pytest.mark.parametrize(
    "error",
    [
        "CUDA error: an illegal memory access was encountered",
        "HIP error: device-side assert triggered",
        "level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)",
    ],
    ids=["cuda", "rocm", "intel"],
)
def test_one_gpu_fault_fails_one_test(project, workers, error):
    project.write("gpu.py", GPU)
    project.write(
        "test_g.py",
        f"""
        import gpu, pytest
        def test_before(): gpu.launch()
        def test_fault(): gpu.launch({error!r})
        @pytest.mark.parametrize("i", range(3))
        def test_after(i): gpu.launch()
        def test_memory(): raise RuntimeError("CUDA out of memory")
        """,
    )
    result = project.pytest(*workers)
    assert [x for x, y in result.outcomes.items() if y != "passed"] == ["test_fault", "test_memory"]
    assert len(result.started) == 6
    crash = result.crash
    assert (crash["kind"], crash["fatal"]) == ("gpu-fault", False)
    assert (crash["test"], crash["message"]) == ("test_g.py::test_fault", error)


@WORKERS
def test_if_fresh_processes_fail_alike_the_machine_is_blamed(project, workers):
    project.write("gpu.py", GPU)
    project.env["BROKEN"] = "CUDA error: uncorrectable ECC error encountered"
    project.write(
        "test_g.py", "import gpu\n" + "".join(f"def test_{i}(): gpu.launch()\n" for i in range(30))
    )
    result = project.pytest(*workers)
    assert 2 < len(result.started) < 8
    assert "Suspect this machine" in result.stderr
    assert result.status != 0


@WORKERS
def test_an_exception_in_another_thread_or_process_is_shown_as_the_cause(project, workers):
    project.write(
        "test_h.py",
        """
        import multiprocessing, queue, threading
        class Tensor:
            def __reduce__(self): raise RuntimeError("only available on CPU")
        def test_feeder():
            channel = multiprocessing.Queue()
            channel.put(Tensor())
            channel.get(timeout=0.5)
        def produce(): raise KeyError("no such shard")
        def test_thread():
            worker = threading.Thread(target=produce)
            worker.start(); worker.join()
            queue.Queue().get(timeout=0.01)
        def test_process():
            worker = multiprocessing.Process(target=produce)
            worker.start(); worker.join()
            multiprocessing.Queue().get(timeout=0.01)
        def test_plain(): queue.Queue().get(timeout=0.01)
        """,
    )
    result = project.pytest(*workers)
    assert [(c["kind"], c["fatal"], c["message"]) for c in result.crashes] == [
        ("exception", False, "RuntimeError: only available on CPU"),
        ("exception", False, "KeyError: 'no such shard'"),
        ("exception", False, "KeyError: 'no such shard'"),
    ]
    assert "only available on CPU" in result.failure("test_feeder")
    assert "only available on CPU" in result.crashes[0]["cause"]


def test_a_feeder_thread_is_heard_without_capture(project):
    project.write(
        "test_h.py",
        """
        import multiprocessing
        def test_feeder():
            channel = multiprocessing.Queue()
            channel.put(lambda: 0)
            channel.get(timeout=1)
        """,
    )
    assert "lambda" in project.pytest("-s").crash["message"]


@WORKERS
def test_crashes_that_follow_one_parameter(project, workers):
    project.write(
        "test_p.py",
        """
        import faults, pytest
        @pytest.mark.parametrize("size", [1, 2])
        @pytest.mark.parametrize("dtype", ["float32", "float64"])
        def test_grid(dtype, size):
            if dtype == "float64": faults.write_null()
        @pytest.mark.parametrize("seed", range(9))
        def test_seed(seed):
            if seed == 4: faults.write_null()
        """,
    )
    result = project.pytest(*workers)
    assert "test_grid crashed only with dtype=float64 (2 of 2 cases)" in result.stderr
    assert "test_seed crashed only" not in result.stderr
