"""`run --guard`: a page heap that the debugger serves, so that a bad access is itself the crash.

A guarded module's import slots for `malloc` and its relatives point at unmapped addresses. Each
call therefore stops its thread, and the debugger answers it. `heap` decides where blocks lie and
what a bad address means, and `functions` lists the calls. `linux.guard` and `windows.guard` act in
the stopped thread.
"""
