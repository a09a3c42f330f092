"""`run --guard`: a page heap that the tracer serves, so that a bad access is itself the crash.

A guarded module's import slots for `malloc` and its relatives point at unmapped addresses. Each
call therefore stops its thread, and the tracer answers it. `heap` decides where blocks lie and what
a bad address means, `functions` lists the calls, and `process` acts in the stopped thread.
"""
