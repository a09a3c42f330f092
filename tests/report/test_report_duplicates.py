from pathlib import Path

import pytest
from ci_logs import SEGFAULT, ask, call, log
from report_history import RACE, RARE, REGRESSION, crash

from crashsite.diagnose import BUILT_IN, diagnose
from crashsite.diagnose.same_bug import Candidate, compared
from crashsite.model import Case, Environment, Evidence, Instruction
from crashsite.render.markdown import draft

SPLIT = "geometry::Mesh::split_edge"
OTHER_TEST = "tests/test_b.py::test_other"
ZEN3 = Environment(cpu="AMD Ryzen 9 5900X", cpu_features=["sse2", "avx2"])


def illegal(function, test, requires, module="torch_cpu.dll"):
    instruction = Instruction("vmovupd ymm21, [rax]", requires)
    return crash(function, test, "SIGILL", module, instruction=instruction)


GRID = illegal("grid_sample", "a.py::test_grid", ["avx512f", "avx512vl"])
BARE = diagnose(Evidence(signal="SIGSEGV"))


@pytest.mark.parametrize(
    ("a", "b", "verdict", "why"),
    [
        (REGRESSION, crash(SPLIT, OTHER_TEST), "same", "same native function"),
        (REGRESSION, crash("", REGRESSION.test, native_stack=[]), "same", "no native frame"),
        (REGRESSION, crash("other", REGRESSION.test), "related", "native frame differs"),
        (REGRESSION, crash(SPLIT, OTHER_TEST, "SIGBUS"), "related", "kind differs"),
        (REGRESSION, crash("geometry::Mesh::refine", OTHER_TEST), "related", "called from"),
        (REGRESSION, RACE, "different", "native frame differs"),
        (GRID, illegal("gemm", OTHER_TEST, ["avx512dq"]), "related", "AVX-512 code in the same"),
        (GRID, illegal("gemm", OTHER_TEST, ["avx2"]), "different", "native frame differs"),
        (GRID, illegal("gemm", OTHER_TEST, ["avx512f"], "cv2.pyd"), "different", "library differs"),
        (BARE, BARE, "related", "all that is known"),
        (BARE, REGRESSION, "different", "too little is known"),
    ],
)
def test_the_verdict_is_the_same_from_both_sides(a, b, verdict, why):
    for this, other in ((a, b), (b, a)):
        (found,) = compared(this, None, [Candidate("x", other, None)], BUILT_IN)
        assert found.verdict == verdict
        assert why in found.reason


def test_a_folder_of_saved_reports():
    Path("saved/old").mkdir(parents=True)
    gemm = illegal("gemm", OTHER_TEST, ["avx512dq"])
    for name, each in (("new.md", GRID), ("old/1.md", gemm), ("2.md", GRID), ("3.md", RARE)):
        text = draft(Case(crash=each, environment=ZEN3)).markdown
        Path("saved", name).write_text(f"Thanks!\n\n{text}\n", "utf-8-sig", newline="\r\n")
    Path("saved/4.log").write_bytes(log(SEGFAULT))
    Path("saved/picture.png").write_bytes(bytes(range(256)) * 9)
    found = ask("report", "saved/new.md", "--against", "saved")
    assert {Path(x["source"]).name: x["verdict"] for x in found["duplicates"]} == {
        "2.md": "same",
        "1.md": "related",
        "3.md": "different",
        "4.log": "different",
    }
    assert "1 same, 1 related, 2 different" in found["markdown"]
    for row in (
        "| native frame | `torch_cpu!grid_sample` | `torch_cpu!gemm` | no |",
        "| it needs | `AVX-512` | `AVX-512` | yes |",
        "| the CPU has that | `no` | `no` | yes |",
    ):
        assert row in found["markdown"]
    assert "nowhere" in call("report", "saved/new.md", "--against", "nowhere", status=2)


def test_a_store(store):
    Path("new.md").write_text(draft(Case(crash=RACE)).markdown, "utf-8")
    found = ask("report", "new.md", "--against", store)["duplicates"]
    assert [x["verdict"] for x in found] == ["same", "related", "different", "different"]
    found = ask("report", RACE.group, "--store", store, "--against", store)["duplicates"]
    assert [x["verdict"] for x in found] == ["related", "different", "different"]
