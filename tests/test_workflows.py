import subprocess

from live import ROOT, TOOLS


def test_each_workflow_passes_actionlint():
    workflows = sorted(ROOT.glob(".github/workflows/*.yml"))
    assert workflows
    checked = subprocess.run([TOOLS / "programs/bin/actionlint", *workflows], capture_output=True)
    assert (checked.returncode, checked.stdout) == (0, b"")
