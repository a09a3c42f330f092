"""Add the crashes of `crashsite run` to the store, and say which of them are new."""

import hashlib
import os
import shlex
import time
from collections.abc import Sequence

import msgspec

from crashsite.diagnose import Knowledge
from crashsite.model import Crash, Findings, Job, Reading
from crashsite.store.store import open_store

_WAIT = 2
_MOST_NOTES = 5


def run_key(crashes: Sequence[Crash]) -> str:
    """The same for a run and for its crashes.json, when that is swept."""
    identity = msgspec.json.encode([(c.pid, c.test, c.phase, c.fault_address) for c in crashes])
    return f"run:{hashlib.sha256(identity).hexdigest()[:20]}"


def remember_run(findings: Findings, knowledge: Knowledge) -> list[str]:
    """Record a run's crashes, and return notes on which are new. It never raises."""
    now, notes = int(time.time()), []
    try:
        key = run_key(findings.crashes)
        with open_store(None, knowledge, create=True, wait=_WAIT) as store, store.transaction():
            for crash in {crash.group: crash for crash in findings.crashes}.values():
                if known := store.seen(crash):
                    group, count, first = known
                    times = "once" if count == 1 else f"{count} times"
                    since = time.strftime("%Y-%m-%d", time.gmtime(first))
                    notes.append(
                        f"{crash.group} is not new: seen {times} since {since}. "
                        f"See: crashsite show {group}"
                    )
                else:
                    notes.append(f"{crash.group} is new to this project's store.")
            if store.stamps([key]):  # In a container, each run has the same process ids.
                key += f":{os.urandom(8).hex()}"
            name = shlex.join(findings.command or ())[:200]
            job = Job(key=key, name=name, event="local run", created=now, started=now)
            job.command = findings.command
            crashes, environment = findings.crashes, findings.environment
            store.add([Reading(job=job, crashes=crashes, environment=environment, counted=False)])
    except Exception as error:
        return [f"The crashes were not added to the store: {error}"]
    return notes[:_MOST_NOTES] + ["For the others, see: crashsite groups"] * (
        len(notes) > _MOST_NOTES
    )
